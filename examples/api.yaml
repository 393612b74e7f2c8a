# A client of one web API. It sees a placeholder for the token; the gateway fills in the value.
version: 1
plugins:
  issues:
    source: ./plugins/dsh-issues
    tools:
      issues_search: {rate: 30/min}
      issues_create:
        action: ask
        args:
          repository: {type: string, pattern: "^my-org/[a-z0-9-]+$"}
    network: [api.github.com]
    secrets:
      GITHUB_TOKEN: {from_env: GITHUB_TOKEN, hosts: [api.github.com]}
