// Describes what the loaded plugins offer, for the gateway to pin.
import { agent } from '../agent.js'
import { FiberState, logged, tools } from '../framework.js'
import { pinnedPackages } from '../loading/load.js'
import { effectLabels, fibers, missingServices, quiet } from '../loading/observe.js'
import { pluginRows } from '../loading/rows.js'
import { given } from '../loading/values.js'
import { canImport } from '../modules/imports.js'
import { messageOf, note, notes } from '../notes.js'
import { SERVICE_ROWS } from '../services/catalogue.js'
import { runningService, startedRows, whyAbsent } from '../services/demand.js'

const HOOKS = ['tools/pre-execute', 'tools/execute', 'tools/post-execute', 'tools/result']
/** Raised for the host's conversation. */
const RAISED = /^(session\/event|agent\/(status|session-start|pre-step|turn-stopping))$/
/** Raised by services inside the sandbox, so they need nothing from the host. */
const LOCAL =
  /^(internal|fs|settings|credentials|domain|storage|llm|approval|subagent|system-prompt)\/|\/change$|^(agent|session)\/(created|disposed)$/
const PROMPT_SOURCES = [
  'systemPrompt.section()',
  'systemPrompt.context()',
  'ctx.on("agent/pre-step")',
  'ctx.on("system-prompt/assemble")',
]
/** Resources that stay open for good, and so are no sign of work in progress. */
const STANDING = new Set(['PipeWrap', 'TTYWrap', 'TCPServerWrap', 'FSEventWrap', 'StatWatcher', 'UDPWrap'])
const POLL_MS = 5

/** Waits for late registrations: until nothing is pending that could lead to one, or for `settleMs`. */
async function settle() {
  const deadline = Date.now() + given.settleMs
  for (let idlePolls = 0; idlePolls < 2 && Date.now() < deadline;) {
    await new Promise(resolve => setTimeout(() => setImmediate(resolve), POLL_MS))
    const pending = process
      .getActiveResourcesInfo()
      .filter(kind => !STANDING.has(kind) && kind !== 'Immediate')
    idlePolls = pending.length ? 0 : idlePolls + 1
  }
  await quiet()
}

/**
 * The names in labels such as `ctx.on("name")`.
 * @param {Set<string>} labels
 * @param {string} method
 */
const labelled = (labels, method) =>
  [...labels]
    .filter(label => label.startsWith(`${method}("`))
    .map(label => label.slice(method.length + 2, -2))

async function skills() {
  const service = runningService('skills')
  const options = { cwd: given.workspace, scope: agent }
  /** @param {unknown} error */
  const leaveOut = error => void note(`A skill is left out: ${messageOf(error)}`)
  const listed = (await service?.list(options).catch(leaveOut)) ?? []
  const loaded = await Promise.all(
    listed.map((/** @type {any} */ { name }) => service.get(name, options).catch(leaveOut)),
  )
  return loaded.filter(Boolean).map(({ name, description, content }) => ({ name, description, content }))
}

/** A plugin that only provides search or fetch is of no use without the tool that calls it. */
function needs() {
  const provides = runningService('web')?.providedByPlugins?.size
  return provides && !pluginRows.some(row => row.name.endsWith('/dsh-tool-web'))
    ? ['builtin:dsh-tool-web']
    : []
}

function notePackages() {
  for (const { name, root, manifest } of pinnedPackages) {
    const { client, compatibility } = manifest.dsh ?? {}
    if (client) note(`The client half of ${name}, which is for dsh's web page, is ignored.`)
    if (manifest.peerDependencies?.sharp && !canImport(root, 'sharp'))
      note(
        `${name} expects dsh's copy of sharp, which dshgate does not carry; the package can go in \`with\`.`,
      )
    if (compatibility)
      note(
        `${name} states dsh.compatibility ${JSON.stringify(compatibility)}; dshgate runs dsh ${DSH_VERSION}.`,
      )
  }
}

async function noteFibers() {
  for (const fiber of fibers) {
    if (fiber.state === FiberState.pending)
      note(`A part of it stays off, since it needs ${missingServices(fiber).map(whyAbsent).join(' and ')}.`)
    await fiber.await().catch(error => note(`A part of it failed to start: ${messageOf(error)}`))
  }
}

/** @param {Set<string>} labels */
function noteNoTools(labels) {
  const disabled = pluginRows.filter(row => row.disabled).map(row => row.id)
  const registered = [...labels].filter(label => !['anonymous', 'ctx.plugin()'].includes(label))
  const what = registered.length ? `only ${registered.slice(0, 8).join(', ')}` : 'nor anything else'
  const cure = disabled.length
    ? `These rows are disabled: ${disabled.join(', ')}.`
    : 'If it should have tools, it may need `config`, or a backend to answer (`pin --with-grants`).'
  note(`It registers no tool, ${what}. ${cure}`)
  noteLogged(logged.firstWarning, logged.warning ?? logged.line)
}

/** @param {(string | undefined)[]} entries */
function noteLogged(...entries) {
  for (const said of entries) if (said) note(`It logged: ${said.split('\n', 1)[0].slice(0, 400)}`)
}

/** @param {{name: string}[]} offered */
function noteHiddenTools(offered) {
  const names = new Set(offered.map(tool => tool.name))
  const hidden = tools
    .schemas()
    .filter(tool => !names.has(tool.name))
    .map(tool => tool.name)
  if (hidden.length) note(`It hides these tools from the agent itself: ${hidden.slice(0, 8).join(', ')}.`)
}

export async function describe() {
  await settle()
  const labels = effectLabels()
  const events = labelled(labels, 'ctx.on')
  const listeners = events.filter(event => !HOOKS.includes(event) && !LOCAL.test(event))
  for (const event of listeners)
    if (!RAISED.test(event)) note(`It listens to "${event}", which dshgate never raises.`)
  const manifest = {
    tools: tools.schemas(agent),
    hooks: [
      ...(labels.has('tools.guard()') ? ['guard'] : []),
      ...HOOKS.filter(hook => events.includes(hook)),
    ],
    listeners,
    prompt: PROMPT_SOURCES.some(label => labels.has(label)),
    skills: await skills(),
    commands:
      runningService('commands')
        ?.list(agent)
        .map((/** @type {any} */ { name, description }) => ({ name, description })) ?? [],
    rows: [...pluginRows, ...SERVICE_ROWS.filter(row => startedRows.has(row))].map(
      ({ id, name, disabled, config }) => ({
        id: String(id),
        name,
        disabled: disabled === true,
        config: config ?? null,
      }),
    ),
    settings: runningService('settings')?.summary?.() ?? {},
    provides: labelled(labels, 'ctx.provide'),
    needs: needs(),
  }
  for (const namespace of Object.keys(given.settings)) {
    if (!(namespace in manifest.settings))
      note(`\`settings\` names "${namespace}", which the plugin has not registered.`)
  }
  notePackages()
  noteHiddenTools(manifest.tools)
  await noteFibers()
  if (![manifest.tools, manifest.hooks, manifest.skills, manifest.needs].some(list => list.length))
    noteNoTools(labels)
  // Beside its hooks or skills it may have tools from a server that did not start.
  else if (!manifest.tools.length) noteLogged(logged.firstWarning)
  return { ...manifest, notes: [...notes] }
}
