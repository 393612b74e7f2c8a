// The host's conversation, told to plugins as dsh's agent loop would tell it; and what they add to the prompt.
import { agentEvents, assembleContextFor } from '@deepseek-ai/dsh-agent'
import {
  CallId,
  createAssistantMessage,
  createToolResultMessage,
  createUserMessage,
} from '@deepseek-ai/dsh-llm'
import { agent, asAgent } from '../agent.js'
import { isPlugins, root, systemPrompt } from '../framework.js'
import { textOf } from '../mending/content.js'
import { frameworkSections } from '../mending/prompts.js'
import { endStep, endTurn, position, startStep, startTurn } from '../turns.js'

const ON_SURFACE = { surfaceOp: 'append' }
const IN_A_STEP = new Set(['assistant/message', 'tool/call', 'tool/result'])
const PROMPT_EVENTS = ['agent/pre-step', 'system-prompt/assemble']
const LONGEST_PREPARATION_MS = 2000

let hostPrompts = false
/** @type {{turn: string, done: Promise<unknown>} | undefined} */
let prepared
/** @type {Promise<unknown>} batches are told in the order in which they came */
let backlog = Promise.resolve()

/** @param {string} text */
const textBlocks = text => [{ type: /** @type {const} */ ('text'), text: text ?? '' }]
/** @param {string} text */
const userMessage = text => createUserMessage({ content: textBlocks(text), source: { kind: 'user' } })

/** @type {Record<string, (event: any) => unknown>} */
const TELL = {
  'turn/start': () => startTurn('host'),
  'user/message': ({ text }) => agent.session.append('user/message', userMessage(text), ON_SURFACE),
  'assistant/message'({ text }) {
    const message = createAssistantMessage({
      content: textBlocks(text),
      source: { provider: 'host', model: 'host' },
    })
    agent.session.append('assistant/message', { ...position, message }, ON_SURFACE)
    endStep()
  },
  'tool/call': ({ callId, name, arguments: args }) =>
    agent.session.append('tool/call', {
      ...position,
      callId,
      name,
      arguments: typeof args === 'string' ? args : JSON.stringify(args ?? {}),
    }),
  'tool/result'({ callId, text, isError }) {
    const message = createToolResultMessage({
      callId: CallId(callId),
      content: textBlocks(text),
      isError: Boolean(isError),
    })
    agent.session.append('tool/result', { ...position, message }, ON_SURFACE)
  },
  async 'turn/end'() {
    const stopping = agentEvents(root, agent).serial('agent/turn-stopping', {
      turn: position.turn,
      signal: new AbortController().signal,
    })
    await stopping.catch(error => console.error(error))
    endTurn()
  },
  'agent/status'({ status }) {
    agent.status = status
    agentEvents(root, agent).emit('agent/status', { status })
  },
}

/** @param {{events: any[]}} request */
export async function publish({ events }) {
  const told = backlog.then(async () => {
    for (const event of events) {
      if (IN_A_STEP.has(event.type)) startStep()
      if (Object.hasOwn(TELL, event.type)) await asAgent(() => TELL[event.type](event))
    }
  })
  backlog = told.catch(() => {})
  await told
}

/** @param {AbortSignal} signal */
async function sections(signal) {
  const assembly = await systemPrompt.assemble(assembleContextFor(agent, signal))
  /** @type {Record<string, unknown>} */
  const variables = { cwd: agent.session.header.cwd, ...assembly.variables }
  // dsh fails the whole prompt over one unknown {{name}}; here it stays as written.
  /** @param {string} text */
  const fill = text =>
    text.replace(/\{\{(\w+)\}\}/g, (whole, name) =>
      String(Object.hasOwn(variables, name) ? (variables[name] ?? whole) : whole),
    )
  return [...assembly.sections, ...assembly.contexts]
    .filter(({ name }) => !frameworkSections.has(name))
    .map(({ text }) => fill(textOf(text)))
    .filter(text => text.trim())
}

/**
 * @param {string} text
 * @param {AbortSignal} signal
 */
async function appendedMessages(text, signal) {
  const messages = text ? [userMessage(text)] : []
  const payload = { messages: [...messages], turn: Math.max(position.turn, 1), step: 1, signal }
  const decision = await agentEvents(root, agent).waterfall('agent/pre-step', payload, async () => ({
    kind: 'enter',
    messages: payload.messages,
  }))
  if (decision?.kind !== 'enter') return []
  // A listener may also have added blocks to the user's own message.
  return decision.messages
    .map(message =>
      textOf(message.content?.filter?.(block => block.type !== 'text' || block.text !== text) ?? message),
    )
    .filter(Boolean)
}

/**
 * @param {string} text
 * @param {AbortSignal} signal
 */
const enterStep = (text, signal) =>
  asAgent(async () => ({ sections: await sections(signal), messages: await appendedMessages(text, signal) }))

/**
 * @param {{text?: string}} request
 * @param {AbortSignal} signal
 */
export function prompt({ text = '' }, signal) {
  hostPrompts = true
  return enterStep(text, signal)
}

/**
 * In dsh a prompt is made before any tool runs, and plugins set up their state for the turn as it is.
 * Under a host that asks for none, one is made for each turn and thrown away.
 * @returns {Promise<unknown> | undefined}
 */
export function prepareTurn() {
  const hooks = /** @type {any} */ (root.events)._hooks
  const isHeard = PROMPT_EVENTS.some(event =>
    hooks[event]?.some((/** @type {any} */ hook) => isPlugins(hook.ctx)),
  )
  if (hostPrompts || !isHeard) return undefined
  const turn = `${agent.id} ${position.turn}`
  if (prepared?.turn !== turn) {
    const signal = AbortSignal.timeout(LONGEST_PREPARATION_MS)
    const late = new Promise(resolve => signal.addEventListener('abort', resolve))
    prepared = { turn, done: Promise.race([enterStep('', signal).catch(console.error), late]) }
  }
  return prepared.done
}
