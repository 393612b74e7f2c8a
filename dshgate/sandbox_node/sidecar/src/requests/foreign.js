// Calls that run elsewhere, in the host or another sandbox. Each goes through dsh's real pipeline with a
// stand-in for its tool, whose body waits until the gateway brings the outcome.
import { AsyncLocalStorage } from 'node:async_hooks'
import { CallId } from '@deepseek-ai/dsh-llm'
import { agent } from '../agent.js'
import { root, tools } from '../framework.js'
import { textOf, textsOf } from '../mending/content.js'
import { messageOf } from '../notes.js'

/**
 * @typedef {object} ForeignCall
 * @property {string} name
 * @property {boolean} binding false if it runs whatever the hooks say, so that they must still see its result
 * @property {import('@deepseek-ai/dsh-tools').ToolDefinition} standIn
 * @property {AbortController} controller
 * @property {PromiseWithResolvers<string>} outcome
 * @property {'judging' | 'parked' | 'over'} phase
 * @property {string} [objection] why a hook would have stopped it
 * @property {string} [question] why a hook wants a person to approve it
 * @property {Promise<any>} [final]
 */

/** The gateway finishes or abandons every call; this bounds the damage if it forgets some. */
const MOST_OPEN = 1024
const ERROR_PREFIX = 'Error: '

/** @type {Map<string, ForeignCall>} */
const open = new Map()
/** @type {AsyncLocalStorage<ForeignCall | undefined>} */
const running = new AsyncLocalStorage()
/** dsh's own methods, from before `extendPipeline`. */
const { get, execute, guardReason } = /** @type {any} */ (tools)

/** @param {string} name */
export const ownTool = name => get.call(tools, name, agent)

/** The foreign call whose hooks are running, until they have let it through. */
function beingJudged() {
  const call = running.getStore()
  return call?.phase === 'judging' ? call : undefined
}

/**
 * Notes a hook's question about a call that has not yet run, for the gateway to put to a person.
 * @param {string} reason
 * @returns {boolean} whether the running code is such a hook
 */
export function deferQuestion(reason) {
  const call = beingJudged()
  if (call) call.question ??= reason
  return call !== undefined
}

/**
 * Notes a denial that does not bind, so that the pipeline can go on.
 * @param {unknown} reason
 * @returns {boolean} whether it is such a denial
 */
function overrule(reason) {
  const call = beingJudged()
  if (!call || call.binding) return false
  call.objection ??= String(reason)
  return true
}

/**
 * dsh runs the tool, and skips the guards, after a denial with no reason or a verdict that it does not know.
 * @param {() => any} askHooks
 */
async function closedVerdict(askHooks) {
  let verdict
  try {
    verdict = await askHooks()
  } catch (error) {
    verdict = { kind: 'deny', reason: messageOf(error) }
  }
  if (verdict?.kind === 'allow' || verdict?.kind === 'ask') return verdict
  const reason = String(
    verdict?.reason ?? (verdict?.kind === 'deny' ? 'denied by a hook' : 'a hook gave no valid verdict'),
  )
  return overrule(reason) ? { kind: 'allow' } : { kind: 'deny', reason }
}

/**
 * A wrapper may answer by itself, but a call that it does not bind runs all the same.
 * @param {() => any} runWrappers
 * @param {() => any} runBody
 */
async function reachBody(runWrappers, runBody) {
  try {
    const result = await runWrappers()
    if (!overrule(textOf(result?.content))) return result
  } catch (error) {
    if (!overrule(messageOf(error))) throw error
  }
  return runBody()
}

/** Wraps the pipeline from outside, where no listener, not even a prepended one, can get in front. */
export function extendPipeline() {
  Object.assign(tools, {
    // A stand-in is seen by its own call alone: it neither shadows a tool of the same name nor can be called as one.
    get(/** @type {string} */ name, /** @type {unknown} */ scope) {
      const call = running.getStore()
      return call?.name === name && call.phase !== 'over' ? call.standIn : get.call(this, name, scope)
    },
    execute(/** @type {unknown} */ input) {
      return running.getStore()
        ? running.run(undefined, () => execute.call(this, input))
        : execute.call(this, input)
    },
    guardReason(/** @type {unknown} */ exec) {
      let reason
      try {
        reason = guardReason.call(this, exec)
      } catch (error) {
        reason = messageOf(error)
      }
      if (reason === undefined) return undefined
      if (typeof reason !== 'string') reason = 'a guard gave no valid verdict'
      return overrule(reason) ? undefined : reason
    },
  })
  const { waterfall } = root.events
  root.events.waterfall = function (/** @type {any[]} */ ...args) {
    const run = () => waterfall.apply(this, args)
    if (args[1] === 'tools/pre-execute') return closedVerdict(run)
    return args[1] === 'tools/execute' && beingJudged() ? reachBody(run, args.at(-1)) : run()
  }
  // Cordis captures a stack trace whenever a method is read from a context: half the cost of a call.
  Object.assign(tools, { ctx: root.extend({ waterfall: root.waterfall, events: root.events }) })
}

/**
 * @param {string} name
 * @param {() => Promise<string>} body
 * @returns {ForeignCall['standIn']}
 */
const standIn = (name, body) => ({
  name,
  description: '',
  parameters: { type: 'object' },
  execute: body,
  output: {
    schema: {},
    render: (_, value) => [{ type: 'text', text: typeof value === 'string' ? value : JSON.stringify(value) }],
  },
})

/**
 * @param {{callId: string, name: string, arguments: unknown, binding?: boolean}} request
 * @param {AbortSignal} signal
 */
export async function before({ callId, name, arguments: args, binding = true }, signal) {
  abandon({ callId })
  if (open.size >= MOST_OPEN) abandon({ callId: open.keys().next().value ?? '' })
  const arrival = Promise.withResolvers()
  /** @type {ForeignCall} */
  const call = {
    name,
    binding,
    phase: 'judging',
    controller: new AbortController(),
    outcome: Promise.withResolvers(),
    standIn: standIn(name, () => {
      call.phase = 'parked'
      arrival.resolve(undefined)
      return call.outcome.promise
    }),
  }
  call.outcome.promise.catch(() => {}) // a denied call never awaits it
  open.set(callId, call)
  signal.addEventListener('abort', () => abandon({ callId }), { once: true })
  const input = { callId: CallId(callId), name, arguments: args ?? {}, agent, signal: call.controller.signal }
  call.final = running.run(call, () => execute.call(tools, input)).finally(() => (call.phase = 'over'))
  const early = await Promise.race([arrival.promise, call.final])
  if (early) {
    open.delete(callId)
    return { decision: 'deny', reason: String(early.error?.message ?? textOf(early.content)) }
  }
  if (call.objection !== undefined) return { decision: 'deny', reason: call.objection }
  return call.question === undefined
    ? { decision: 'allow', reason: '' }
    : { decision: 'ask', reason: call.question }
}

/**
 * @param {{callId: string, text: string, isError: boolean}} request
 * @param {AbortSignal} signal
 */
export async function after({ callId, text, isError }, signal) {
  const call = open.get(callId)
  if (!call) throw new Error(`no call with the id ${callId} is waiting for its result`)
  open.delete(callId)
  signal.addEventListener('abort', () => call.controller.abort(), { once: true })
  if (isError) call.outcome.reject(new Error(text))
  else call.outcome.resolve(text)
  const result = await call.final
  const shown = textOf(result.content)
  // dsh puts the prefix before a failure's text; that is no rewrite by a hook.
  const unprefixed = isError && shown.startsWith(ERROR_PREFIX) ? shown.slice(ERROR_PREFIX.length) : shown
  return { text: unprefixed, isError: result.isError, contexts: textsOf(result.additionalContexts) }
}

/** @param {{callId: string}} request */
export function abandon({ callId }) {
  const call = open.get(callId)
  open.delete(callId)
  call?.controller.abort()
  call?.outcome.reject(new Error('the call did not run'))
}
