// Every service that a sandbox can have, under the row id and with the config that dsh's own profile gives it.
// To add one: put its package in package.json and a row here. docs/compatibility.md has the same table.

/**
 * @typedef {object} Provision
 * @property {string} service what plugins inject
 * @property {() => any} [provider] our own module, in place of the package that `name` gives
 * @property {string[]} [uses] services that it looks up without injecting them
 * @property {boolean} [slow] it is not usable in the turn in which it starts
 * @property {string} [limits] what a deployer should be told, once a plugin has asked for it
 * @typedef {import('../loading/rows.js').Row & Provision} ServiceRow
 */

/** @param {string} name */
const dsh = name => `@deepseek-ai/dsh-${name}`
/** @param {string} folder */
const inHome = folder => ({ __jsExpr: `dshHomePath('${folder}')` })

/** @type {ServiceRow[]} */
export const SERVICE_ROWS = [
  {
    service: 'agentDefaultModel',
    id: 'agent-default-model',
    name: dsh('agent-default-model'),
    uses: ['settings'],
    config: { provider: 'deepseek-official', model: 'deepseek-v4-flash' },
  },
  {
    service: 'approval',
    id: 'approval',
    name: dsh('user-approval'),
    provider: () => require('./approval.js'),
  },
  {
    service: 'attachments',
    id: 'attachment-local',
    name: dsh('attachment-local'),
    provider: () => require('./attachments.js'),
  },
  {
    service: 'agentLoop',
    id: 'agent-loop',
    name: dsh('agent-loop'),
    uses: ['sessionPersistence'],
    config: { agents: [] },
  },
  {
    service: 'cmdlineArgs',
    id: 'cmdline',
    name: dsh('cmdline'),
    provider: () => require('./launch.js').commandLine,
  },
  { service: 'commands', id: 'commands', name: dsh('commands') },
  {
    service: 'credentials',
    id: 'credentials',
    name: dsh('credentials-local'),
    provider: () => require('./credentials.js'),
  },
  {
    service: 'dshHomePath',
    id: 'home-paths',
    name: dsh('home-paths'),
    provider: () => require('./home-path.js'),
  },
  // dsh's sandboxed fs and shell would confine a second time, to less than the policy grants.
  { service: 'fs', id: 'fs-sandbox', name: dsh('fs-local'), provider: () => require('./fs.js') },
  { service: 'shell', id: 'bash-sandbox', name: dsh('bash-local'), config: { timeoutMs: 60000 } },
  { service: 'goals', id: 'goal', name: dsh('goal') },
  { service: 'invariants', id: 'invariants', name: dsh('invariants') },
  {
    service: 'launchEnvironment',
    id: 'launch-environment',
    name: dsh('launch-environment'),
    provider: () => require('./launch.js').environment,
  },
  { service: 'jobs', id: 'jobs', name: dsh('jobs-local') },
  {
    service: 'llm',
    id: 'llm',
    name: dsh('llm'),
    limits:
      "It can call a model (llm) only if the policy gives it the secret DEEPSEEK_API_KEY and that endpoint's host.",
  },
  { service: 'llm', id: 'llm-deepseek', name: dsh('llm-deepseek'), uses: ['credentials', 'settings'] },
  {
    service: 'permissionPresets',
    id: 'permission',
    name: dsh('permission-presets'),
    provider: () => require('./presets.js'),
    limits:
      'It may act only under one of its permission presets; `rows.permission.config.defaultPreset` chooses it.',
  },
  {
    service: 'sandboxPolicy',
    id: 'sandbox-policy',
    name: dsh('sandbox-policy'),
    config: { mode: 'workspace-write' },
  },
  {
    service: 'sessionPersistence',
    id: 'session-persistence-jsonl',
    name: dsh('session-persistence-jsonl'),
    config: { root: inHome('sessions') },
  },
  {
    service: 'sessionProjections',
    id: 'session-projection',
    name: dsh('session-projection'),
    provider: () => require('./projections.js'),
  },
  {
    service: 'sessionQuery',
    id: 'session-query-sqlite',
    name: dsh('session-query-sqlite'),
    config: { path: ':memory:', openAt: 'first-search' },
    limits:
      "Its session queries (sessionQuery) see only what its own sandbox was told, not the host's history.",
  },
  {
    service: 'sessionTitle',
    id: 'session-title',
    name: dsh('session-title'),
    config: { fallbackMaxWords: 5, fallbackMaxBytes: 40, maxTitleBytes: 80 },
  },
  {
    service: 'settings',
    id: 'settings',
    name: dsh('settings-file'),
    provider: () => require('./settings.js'),
  },
  { service: 'shellEnv', id: 'shell-env', name: dsh('shell-env') },
  { service: 'skills', id: 'skill', name: dsh('skill'), provider: () => require('./skills.js') },
  { service: 'spillStore', id: 'spill-local', name: dsh('spill-local') },
  { service: 'storage', id: 'storage', name: dsh('storage') },
  { service: 'storage', id: 'storage-json', name: dsh('storage-json'), config: { root: inHome('storages') } },
  {
    service: 'storageDomain',
    id: 'storage-domain',
    name: dsh('storage-domain'),
    config: { backend: 'json' },
    slow: true,
  },
  {
    service: 'subagents',
    id: 'subagent',
    name: dsh('subagent'),
    limits:
      "Its subagents (subagents) run inside its sandbox, with its own tools and not the host's, and need a model (llm).",
  },
  { service: 'subagents', id: 'subagent-spawn-in-process', name: dsh('subagent-spawn-in-process') },
  { service: 'subagents', id: 'subagent-fork-in-process', name: dsh('subagent-fork-in-process') },
  { service: 'subprocess', id: 'subprocess', name: dsh('subprocess-local') },
  { service: 'timer', id: 'timer', name: '@deepseek-ai/cordis-plugin-timer' },
  { service: 'tokenMeter', id: 'token-meter', name: dsh('token-meter') },
  { service: 'toolResultPruner', id: 'tool-result-pruner', name: dsh('compaction-tool-result-pruner') },
  { service: 'typert', id: 'typert', name: dsh('typert-registry') },
  {
    service: 'userQuestions',
    id: 'user-questions',
    name: dsh('user-questions'),
    limits: 'Putting a question to the user (userQuestions) fails: only approvals reach a person.',
  },
  { service: 'web', id: 'web', name: dsh('web'), provider: () => require('./web.js') },
  {
    service: 'web',
    id: 'web-search-deepseek',
    name: dsh('web-search-deepseek'),
    uses: ['credentials'],
    config: { apiKeyEnv: 'DEEPSEEK_API_KEY' },
  },
  {
    service: 'webServer',
    id: 'webserver',
    name: dsh('host-webserver'),
    config: { host: '127.0.0.1', port: 3080 },
    slow: true,
    limits:
      'Its web routes (webServer) are served inside its sandbox only, unless `listen` publishes the port.',
  },
  {
    service: 'workspaceRegistry',
    id: 'workspace',
    name: dsh('workspace'),
    provider: () => require('./workspaces.js'),
    slow: true,
  },
]

/** Context methods that a service adds, so that using one starts it. */
export const MIXINS = new Map(
  ['timeout', 'interval', 'setTimeout', 'setInterval', 'throttle', 'debounce'].map(name => [name, 'timer']),
)

const NO_BROWSER = "it serves dsh's web page"
const NO_LOOP = "it belongs to dsh's agent loop, and the host runs its own"

/** Services with no meaning here, and why. A plugin that cannot start without one gets one whose operations fail. */
export const ABSENT_SERVICES = new Map([
  ...[
    'apiProxy',
    'authorization',
    'clientModules',
    'connection',
    'directoryPicker',
    'fileReferences',
    'sessionProjectionCache',
    'sessionReferenceResolver',
    'messageFeedback',
    'typertGateway',
    'webRuntime',
    'webStartup',
  ].map(name => /** @type {const} */ ([name, NO_BROWSER])),
  ...['agentPresets', 'codeRuntime', 'compaction', 'planMode', 'workflowEngine'].map(
    name => /** @type {const} */ ([name, NO_LOOP]),
  ),
  ...['cordisInspect', 'dynamicCordisRunner', 'hmr', 'loader'].map(
    name => /** @type {const} */ ([name, 'only pinned code is loaded']),
  ),
  ['appExit', 'a plugin cannot end the host'],
  ['sessionTelemetry', "the host's sessions are not dsh's"],
  ['pluginInventory', 'a plugin cannot see the others'],
  ['sandbox', 'the whole plugin is confined already, and cannot build a sandbox of its own'],
  ['terminals', 'a terminal needs a native add-on'],
])

/** What `builtin:` can name, beside the services. */
export const BUILTIN_ROWS = [
  { id: 'fs-observation-policy', name: dsh('fs-observation-policy') },
  { id: 'mcp-client', name: dsh('mcp-client') },
  { id: 'repeat-tool-reminder', name: dsh('repeat-tool-reminder') },
  { id: 'skill-filesystem', name: dsh('skill-filesystem') },
  { id: 'timeout-policy', name: dsh('tool-call-timeout-policy') },
  { id: 'tool-ask-user', name: dsh('tool-ask-user') },
  { id: 'tool-bash', name: dsh('tool-bash') },
  { id: 'tool-fs', name: dsh('tool-fs') },
  { id: 'tool-jobs', name: dsh('tool-jobs') },
  { id: 'tool-skill', name: dsh('tool-skill') },
  { id: 'tool-str-replace-editor', name: dsh('tool-str-replace-editor') },
  { id: 'tool-todo', name: dsh('tool-todo'), config: { allowParallelInProgress: true } },
  { id: 'tool-web', name: dsh('tool-web') },
]

/** dsh's plugins that are not built in, yet need config that only dsh's profile holds. */
export const PROFILE_ROWS = [
  { id: 'tool-fs-search', name: dsh('tool-fs-search'), config: { sampleOverCapGlobResults: false } },
]
