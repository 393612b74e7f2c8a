# A plugin that runs git. Beneath a write grant, .git is read-only unless it is named too.
# Name it only for a plugin that commits: a hook put there runs, unconfined, at your next git command.
version: 1
workspace: ./project
plugins:
  git:
    source: ./plugins/dsh-git
    tools:
      "*": allow
    exec: [git]
    files:
      write: [./project, ./project/.git]
    home: {.gitconfig: ./gitconfig}
    limits: {timeout: 2min}
