// The agent that plugins see. It stands for the host's agent, which runs in another process.
import { Inbox, agentEvents } from '@deepseek-ai/dsh-agent'
import { SessionId } from '@deepseek-ai/dsh-session'
import { createScope } from '@deepseek-ai/dsh-scope'
import { notify } from './channel.js'
import { agents, pluginContext, root, sessions } from './framework.js'
import { textOf } from './mending/content.js'
import { unsupported } from './notes.js'
import { service } from './services/demand.js'

/** @type {any} */
export let agent
/** @type {() => Promise<void>} */
let retire

/** @param {string} method */
const cannotDrive = method => () => {
  throw unsupported(`agent.${method}`, "a plugin cannot drive the host's agent")
}

/** @param {unknown} message */
function inject(message) {
  const text = textOf(message)
  if (text) notify('inject', { text })
}

/** @param {string} cwd */
export async function startAgent(cwd) {
  const id = SessionId(`session-${Date.now().toString(36)}${Math.random().toString(36).slice(2, 8)}`)
  const session = sessions.prepare(id, { meta: { cwd } })
  /** @type {any} */
  const created = {
    id,
    session,
    // The host's model is out of reach; this is the one that the sandbox's `llm` answers with.
    get options() {
      return service('agentDefaultModel').currentSelection()
    },
    status: 'idle',
    inject,
    inbox: new Inbox(session, { inserted: inject, discarded() {}, claimed() {} }),
    followup: cannotDrive('followup'),
    steer: cannotDrive('steer'),
    send: cannotDrive('send'),
    cancel: cannotDrive('cancel'),
    runMaintenance: async (/** @type {Function} */ task) => task(new AbortController().signal),
    whenIdle: () =>
      new Promise(resolve => {
        if (created.status === 'idle') return resolve(undefined)
        const stopListening = root.on('agent/status', ({ status }) => {
          if (status !== 'idle') return
          stopListening()
          resolve(undefined)
        })
      }),
  }
  const scope = createScope(pluginContext, created)
  created.ctx = scope.ctx.extend({ agent: created })
  await scope.ctx.fiber.await()
  const leaveSessions = sessions.enter(session)
  const leaveAgents = agents.enter(created, undefined)
  agent = created
  retire = async () => {
    leaveAgents()
    leaveSessions()
    await scope.dispose()
  }
  sessions.announce(session)
  agents.announce(created)
  agentEvents(root, created).emit('agent/session-start', { source: 'startup' })
}

/**
 * Runs work as dsh's loop would, so that `agents.currentInitiator()` finds the agent.
 * Not through `withInitiator`, which would make a stop wait for a call that hangs.
 * @template T
 * @param {() => T} run
 * @returns {T}
 */
export const asAgent = run => /** @type {any} */ (agents).initiators.run(agent, run)

/** Begins a new session, to let go of the old one's log. */
export async function renewAgent() {
  await retire()
  await startAgent(agent.session.header.cwd)
}

export const retireAgent = () => retire?.()
