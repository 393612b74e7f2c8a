// The turns of the agent's session, and the bound on its log.
import { agent, asAgent, renewAgent } from './agent.js'
import { root } from './framework.js'

/** A session keeps its whole log in memory. Past this many characters, the next turn begins a new one. */
const LARGEST_SESSION = 8 * 1024 * 1024
const EVENT_OVERHEAD = 256

export const position = { turn: 0, step: 1 }
let logged = 0
/** @type {'host' | 'call' | undefined} what began the open turn */
let opener
let callsRunning = 0
let stepsWanted = false
let inStep = false
/** @type {Promise<void> | undefined} */
let renewal

export function measureLog() {
  root.on('session/event', (session, event) => {
    if (session === agent?.session) logged += JSON.stringify(event).length + EVENT_OVERHEAD
  })
}

/**
 * The host tells of no steps. They are inferred from its messages, for a plugin whose code names them.
 * @param {string} source
 */
export function anticipateSteps(source) {
  stepsWanted ||= source.includes('step/start') || source.includes('step/end')
}

export function startStep() {
  if (!stepsWanted || inStep || !opener) return
  inStep = true
  agent.session.append('step/start', { ...position })
}

export function endStep() {
  if (inStep) agent.session.append('step/end', { ...position })
  inStep = false
  position.step++
}

export function endTurn() {
  endStep()
  opener = undefined
  agent.session.append('turn/end', { turn: position.turn, reason: { kind: 'completed' } })
}

/** @param {'host' | 'call'} by */
export async function startTurn(by) {
  const full = logged > LARGEST_SESSION
  if (opener === 'call' && full) endTurn()
  // The host's turn continues one that a call began, so that listeners hear no turn that never was.
  const continues = opener === 'call'
  opener = by
  if (continues) return
  if (full) {
    logged = position.turn = 0
    await (renewal = renewAgent().finally(() => (renewal = undefined)))
  }
  position.step = 1
  inStep = false
  agent.session.append('turn/start', { turn: ++position.turn })
  startStep()
}

/**
 * In dsh a tool runs inside a turn, from whose first event plugins learn the session and its folder.
 * A host that tells of no turns gets one long one.
 * @template T
 * @param {() => T} run
 */
export async function withinTurn(run) {
  const full = opener === 'call' && logged > LARGEST_SESSION && callsRunning === 0
  callsRunning++
  try {
    if (!opener || full) await startTurn('call')
    if (renewal) await renewal
    startStep()
    return await asAgent(run)
  } finally {
    callsRunning--
  }
}
