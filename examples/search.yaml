# A search provider has no tool of its own: dsh's web tools run beside it, in the same sandbox.
version: 1
plugins:
  search:
    source: ./plugins/dsh-search-provider
    with: [builtin:dsh-tool-web]
    tools:
      web_search: {rate: 20/min}
    network: [search.example.com]
    secrets:
      SEARCH_KEY: {from_env: SEARCH_KEY, hosts: [search.example.com], header: X-Api-Key}
    limits: {idle: 10min}
