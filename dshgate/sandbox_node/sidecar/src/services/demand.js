// Starts each service when a plugin first reaches for it, so that one which needs only tools pays for no other.
import { resolveConfig, symbols } from '@deepseek-ai/cordis'
import { agents, construct, isPlugins, pluginContext, root } from '../framework.js'
import { given, interpolate } from '../loading/values.js'
import { shared } from '../modules/shared.js'
import { messageOf, note } from '../notes.js'
import { absentService } from './absent.js'
import { ABSENT_SERVICES, MIXINS, SERVICE_ROWS } from './catalogue.js'
import { readOnlyLoader } from './loader.js'

/** @typedef {import('./catalogue.js').ServiceRow} ServiceRow */

const SLOW = SERVICE_ROWS.filter(row => row.slow).map(row => row.service)
/** A slow service's name in quotes, wherever it is then passed, or as a property of a context. */
const LOOKUP = new RegExp(`(?:["']|\\(\`|\\bctx\\??\\.)(${SLOW.join('|')})\\b`, 'g')

/** @type {Set<ServiceRow>} */
export const startedRows = new Set()
/** @type {Map<string, string>} why a service failed to start */
const failures = new Map()

/**
 * @param {string} name
 * @returns {any} the service, if something has started it already
 */
export const runningService = name => root.reflect._getImpl(name)?.value

/** @param {ServiceRow} row */
function start(row) {
  startedRows.add(row)
  if (interpolate(row.disabled)) return
  const exports = row.provider?.() ?? shared(row.name)
  const plugin = exports.default ?? exports
  const required = plugin.inject ?? []
  for (const name of [...required, ...(row.uses ?? [])]) demand(name)
  const config = interpolate(row.config) ?? {}
  /** @param {unknown} error */
  const failed = error => void failures.set(row.service, messageOf(error))
  if (row.slow || !required.every(runningService)) root.plugin(plugin, config).then(undefined, failed)
  else if (typeof plugin !== 'function') plugin.apply(root, resolveConfig(plugin, config))
  else {
    const started = construct(plugin, config)
    if (started[symbols.init]) root.effect(() => started[symbols.init]())
  }
  if (row.limits) note(row.limits)
}

/** @param {string} name */
export function demand(name) {
  if (root.reflect._getImpl(name, false)) return
  for (const row of SERVICE_ROWS) {
    if (row.service !== name || startedRows.has(row)) continue
    try {
      start(row)
    } catch (error) {
      console.error(error)
      failures.set(name, messageOf(error))
    }
  }
}

/**
 * @param {string} name
 * @returns {any} the service, for the sidecar's own use
 */
export function service(name) {
  demand(name)
  if (!runningService(name)) throw new Error(`this needs ${whyAbsent(name)}`)
  return runningService(name)
}

/**
 * `ctx.get` cannot wait for a service that takes time to start, so those start when the code that names them loads.
 * @param {string} source
 */
export function anticipate(source) {
  for (const [, name] of source.matchAll(LOOKUP)) demand(name)
}

/**
 * Names a missing service, with the reason.
 * @param {string} name
 */
export function whyAbsent(name) {
  const row = SERVICE_ROWS.find(candidate => candidate.service === name)
  if (failures.has(name)) return `the service "${name}", which failed to start: ${failures.get(name)}`
  if (row) return `the service "${name}", whose row "${row.id}" is disabled or lacks a service of its own`
  if (ABSENT_SERVICES.has(name))
    return `the service "${name}", which has no meaning here: ${ABSENT_SERVICES.get(name)}`
  return `the service "${name}", which dshgate does not have (a package that provides it can go in \`with\`)`
}

/** @param {string} name */
function provideAbsent(name) {
  const reason = ABSENT_SERVICES.get(name)
  if (!reason || root.reflect._getImpl(name, false)) return
  root.provide(name, absentService(name, reason))
  note(`It needs the service "${name}", whose operations fail here: ${reason}.`)
}

/**
 * Lets whole rows start that wait for a service with no meaning here. A nested `inject` is left waiting,
 * which is how a plugin says that it can do without.
 * @param {Iterable<import('@deepseek-ai/cordis').Fiber>} fibers
 */
export function provideAbsentServices(fibers) {
  for (const fiber of fibers)
    if (fiber.parent === pluginContext) Object.keys(fiber.inject).forEach(provideAbsent)
}

export function startOnDemand() {
  // These read their settings a turn after they start, which would be too late for the call that started them.
  for (const row of SERVICE_ROWS) if (Object.hasOwn(given.settings, row.id)) demand(row.service)
  root.on('internal/plugin', fiber => {
    if (fiber.uid !== null && isPlugins(fiber.ctx)) Object.keys(fiber.inject).forEach(demand)
  })
  root.on('internal/get', (ctx, name, _error, next) => {
    const owner = MIXINS.get(name)
    demand(owner ?? name)
    return owner && runningService(owner) ? Reflect.get(ctx, name) : next()
  })
  // An agent that a plugin creates runs on dsh's own loop, inside the sandbox.
  const registry = /** @type {any} */ (agents)
  const { requireFactory } = registry
  registry.requireFactory = function () {
    if (!this.factory) demand('agentLoop')
    return requireFactory.call(this)
  }
  // dsh's own services look for each other too, and do without; only the tool pipeline's approval must be there.
  const get = root.reflect.get
  root.reflect.get = function (/** @type {string} */ name, /** @type {boolean | undefined} */ strict) {
    if (name === 'approval' || isPlugins(this.ctx)) demand(name)
    const found = get.call(this, name, strict)
    // Lent rather than provided, which would start the nested injects that want all of it.
    return name === 'loader' && isPlugins(this.ctx) ? (found ?? readOnlyLoader) : found
  }
}
