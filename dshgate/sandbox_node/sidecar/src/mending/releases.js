// What earlier and later releases of dsh and Cordis have, where this one holds the same thing under another name.
import { Context } from '@deepseek-ai/cordis'
import { Session } from '@deepseek-ai/dsh-session'
import { root, systemPrompt } from '../framework.js'

/** Later releases name the places of dsh's own sections. The host gets none of those, so only the ends matter. */
const FIRST_SECTIONS = /^(HARNESS_IDENTITY|DEPLOYMENT_PERSONA(_PREFIX)?)$/
const LAST_SECTIONS = /^(HARNESS_SOURCE|WEB_SURFACE|DEPLOYMENT_PERSONA_SUFFIX)$/

const REMOVED = Symbol('dshgate.removed')

/** @param {string} name */
const orderOf = name => (FIRST_SECTIONS.test(name) ? 0 : LAST_SECTIONS.test(name) ? 10000 : 100)

/** @type {ThisType<Session> & object} */
const sessionReaders = {
  snapshotEvents(from = 0, to = Infinity) {
    return this.events.slice(from, to)
  },
  eventAt(/** @type {number} */ seq) {
    return this.events[seq]
  },
  ownEvents() {
    return this.events.slice(this.header.seedLength ?? 0)
  },
}

/**
 * Older Cordis's `ctx.off`.
 * @param {string} event
 * @param {any} listener
 */
function off(event, listener) {
  listener[REMOVED] = listener // Cordis keeps a proxy of it, through which only properties show
  const hooks = /** @type {any} */ (root.events)._hooks[event] ?? []
  const index = hooks.findIndex((/** @type {any} */ { callback }) => callback[REMOVED] === listener)
  return index >= 0 && Boolean(hooks.splice(index, 1))
}

export function mendReleases() {
  Object.assign(Session.prototype, sessionReaders)
  Object.assign(systemPrompt, { getSectionOrder: orderOf, getContextOrder: orderOf })
  Object.assign(Context.prototype, { off })
}
