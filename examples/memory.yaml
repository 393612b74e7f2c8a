# A memory plugin. Its notes last in its private HOME, so it needs no file grant.
# It sees the conversation and adds to the prompt, so it gets no network.
version: 1
plugins:
  memory:
    source: ./plugins/dsh-memory
    tools:
      "*": allow
      memory_purge: deny
    host: [prompt, events]
    limits: {disk: 256MiB}
