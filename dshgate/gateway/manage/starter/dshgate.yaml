# What each plugin may touch. Whatever is not granted here is denied.
# Paths are relative to this file. Commit it together with dshgate.lock.
version: 1
workspace: ./workspace # the tools' working folder; by itself it grants nothing

# remote: {enabled: true} # lets `dshgate add` fetch from npm, GitHub and https://

plugins:
  # `dshgate add SOURCE` writes an entry like this, and `dshgate learn NAME` finds its grants.
  example:
    source: ./plugins/example
    tools:
      example_read: allow # or ask, or deny; a tool that is not named is denied
    files:
      read: [./workspace]
      # write: [./workspace]
    # network: [api.github.com]
    # exec: [git]
    # secrets:
    #   GITHUB_TOKEN: {from_env: GITHUB_TOKEN, hosts: [api.github.com]}
    # limits: {memory: 512MiB, timeout: 55s}
