// Calls that run elsewhere, in the host or another sandbox. Each goes through dsh's real pipeline with a
// stand-in for its tool, whose body waits until the gateway brings the outcome.
import { AsyncLocalStorage } from 'node:async_hooks'
import { CallId } from '@deepseek-ai/dsh-llm'
import { agent } from '../agent.js'
import { root, tools } from '../framework.js'
import { textOf, textsOf } from '../mending/content.js'

/**
 * @typedef {object} ForeignCall
 * @property {string} name
 * @property {import('@deepseek-ai/dsh-tools').ToolDefinition} standIn
 * @property {AbortController} controller
 * @property {PromiseWithResolvers<string>} outcome
 * @property {boolean} reached the hooks have let it through
 * @property {string} [question] why a hook wants a person to approve it
 * @property {Promise<any>} [final]
 */

/** The gateway finishes or abandons every call; this bounds the damage if it forgets some. */
const MOST_PARKED = 1024

/** @type {Map<string, ForeignCall>} */
const parked = new Map()
/** @type {AsyncLocalStorage<ForeignCall | undefined>} */
const running = new AsyncLocalStorage()
const lookUp = tools.get

/** @param {string} name */
export const ownTool = name => lookUp.call(tools, name, agent)

/**
 * Notes a hook's question about a call that has not yet run, for the gateway to put to a person.
 * @param {string} reason
 * @returns {boolean} whether the running code is such a hook
 */
export function deferQuestion(reason) {
  const call = running.getStore()
  if (!call || call.reached) return false
  call.question ??= reason
  return true
}

/** Installs what foreign calls need. It must come before any plugin's listener. */
export function closeVerdicts() {
  // A stand-in is seen by its own call alone, so it neither shadows a tool of the same name nor can be called by one.
  tools.get = function (name, scope) {
    const call = running.getStore()
    return call?.name === name && !call.controller.signal.aborted ? call.standIn : lookUp.call(this, name, scope)
  }
  // dsh runs the tool, and skips the guards, after a denial with no reason or a verdict that it does not know.
  const waterfall = root.events.waterfall
  root.events.waterfall = function (/** @type {any[]} */ ...args) {
    const isVerdict = args[1] === 'tools/pre-execute'
    const answer = waterfall.apply(this, args)
    return isVerdict ? Promise.resolve(answer).then(failClosed) : answer
  }
}

/** @param {any} verdict */
function failClosed(verdict) {
  if (verdict?.kind === 'allow' || verdict?.kind === 'ask') return verdict
  const fallback = verdict?.kind === 'deny' ? 'denied by a hook' : 'a hook gave no valid verdict'
  return { kind: 'deny', reason: String(verdict?.reason ?? fallback) }
}

/**
 * @param {string} name
 * @param {() => Promise<string>} execute
 * @returns {ForeignCall['standIn']}
 */
const standIn = (name, execute) => ({
  name, description: '', parameters: { type: 'object' }, execute,
  output: { schema: {}, render: (_, value) => [{ type: 'text', text: typeof value === 'string' ? value : JSON.stringify(value) }] },
})

/**
 * @param {{callId: string, name: string, arguments: unknown}} request
 * @param {AbortSignal} signal
 */
export async function before({ callId, name, arguments: args }, signal) {
  abandon({ callId })
  if (parked.size >= MOST_PARKED) abandon({ callId: parked.keys().next().value ?? '' })
  const arrival = Promise.withResolvers()
  /** @type {ForeignCall} */
  const call = {
    name, reached: false, controller: new AbortController(), outcome: Promise.withResolvers(),
    standIn: standIn(name, () => {
      call.reached = true
      arrival.resolve(undefined)
      return call.outcome.promise
    }),
  }
  call.outcome.promise.catch(() => {}) // a denied call never awaits it
  parked.set(callId, call)
  signal.addEventListener('abort', () => abandon({ callId }), { once: true })
  const input = { callId: CallId(callId), name, arguments: args ?? {}, agent, signal: call.controller.signal }
  call.final = running.run(call, () => tools.execute(input))
  const early = await Promise.race([arrival.promise, call.final])
  if (!early) return call.question === undefined ? { decision: 'allow', reason: '' } : { decision: 'ask', reason: call.question }
  parked.delete(callId)
  return { decision: 'deny', reason: early.error?.message ?? textOf(early.content) }
}

/** @param {{callId: string, text: string, isError: boolean}} request */
export async function after({ callId, text, isError }) {
  const call = parked.get(callId)
  if (!call) throw new Error(`no call with the id ${callId} is waiting for its result`)
  parked.delete(callId)
  if (isError) call.outcome.reject(new Error(text))
  else call.outcome.resolve(text)
  const result = await call.final
  const shown = textOf(result.content)
  // dsh puts "Error: " before a failure's text; that is no rewrite by a hook.
  const unprefixed = isError && shown.startsWith('Error: ') ? shown.slice('Error: '.length) : shown
  return { text: unprefixed, isError: result.isError, contexts: textsOf(result.additionalContexts) }
}

/** @param {{callId: string}} request */
export function abandon({ callId }) {
  const call = parked.get(callId)
  parked.delete(callId)
  call?.controller.abort()
  call?.outcome.reject(new Error('the call did not run'))
}
