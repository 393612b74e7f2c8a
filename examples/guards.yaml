# Hook plugins over the host's own tools. If the guard fails, those calls are denied;
# if the redactor fails, their results are withheld.
version: 1
plugins:
  guard:
    source: ./plugins/dsh-guard
    hooks:
      tools: [cmd_run, "files_*"]
      may: [deny]
    limits: {timeout: 2s}
  redactor:
    source: ./plugins/dsh-redactor
    hooks:
      tools: ["*"]
      may: [rewrite]
