// The Cordis root, with the four services that every plugin gets.
import { Context, Logger, resolveConfig } from '@deepseek-ai/cordis'
import Agents from '@deepseek-ai/dsh-agent'
import Sessions from '@deepseek-ai/dsh-session'
import SystemPrompt from '@deepseek-ai/dsh-system-prompt'
import Tools from '@deepseek-ai/dsh-tools'

/** Cordis does not export its enum. */
export const FiberState = { pending: 0, loading: 1, active: 2, failed: 3 }
const OF_PLUGIN = Symbol('dshgate.plugin')

// Cordis records a stack for every effect, which is of use only for a plugin's.
const { stackTraceLimit } = Error
Error.stackTraceLimit = 0

export const root = new Context()
/** Plugins hang from this context, and everything that they derive from it inherits the mark. */
export const pluginContext = root.extend({ [OF_PLUGIN]: true })

/** @param {any} ctx */
export const isPlugins = ctx => ctx?.[OF_PLUGIN] === true

/**
 * Starts a service at once. `ctx.plugin` would take a turn of the event loop, which `ctx.get` cannot wait for.
 * @param {any} Provider
 * @param {unknown} [config]
 */
export const construct = (Provider, config = {}) => new Provider(root, resolveConfig(Provider, config))

/** @type {{firstWarning?: string, warning?: string, line?: string}} where a plugin says why it stays idle */
export const logged = {}

/** @type {import('@deepseek-ai/cordis').Exporter} */
const toLog = {
  levels: { default: 2 }, // all but debug
  export(message) {
    const text = Logger.format(toLog, message)
    logged[message.type === 'info' ? 'line' : 'warning'] = text
    logged.firstWarning ??= logged.warning
    console.error(`${message.type} ${message.name}: ${text}`)
  },
}
root.logger.exporter(toLog)

/** @type {SystemPrompt} */
export const systemPrompt = construct(SystemPrompt)
/** @type {Tools} */
export const tools = construct(Tools)
/** @type {Sessions} */
export const sessions = construct(Sessions)
/** @type {Agents} */
export const agents = construct(Agents)

Error.stackTraceLimit = stackTraceLimit
