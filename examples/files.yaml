# dsh's own file tools: they read the manuals, and change only the workspace.
version: 1
workspace: ./workspace
plugins:
  files:
    source: builtin:dsh-tool-fs
    tools:
      read: allow
      edit: allow
      write: ask
    files:
      read: [./manuals]
      write: [./workspace]
