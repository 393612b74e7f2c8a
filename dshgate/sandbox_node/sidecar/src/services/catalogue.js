export const SERVICE_ROWS = [
  { id: 'approval', name: '@deepseek-ai/dsh-user-approval', service: 'approval', provider: () => require('./approval.js') },
  { id: 'fs-sandbox', name: '@deepseek-ai/dsh-fs-local', service: 'fs' },
  { id: 'skill', name: '@deepseek-ai/dsh-skill', service: 'skills' },
  { id: 'commands', name: '@deepseek-ai/dsh-commands', service: 'commands' },
]
export const BUILTIN_ROWS = [{ id: 'tool-todo', name: '@deepseek-ai/dsh-tool-todo', config: { allowParallelInProgress: true } }]
