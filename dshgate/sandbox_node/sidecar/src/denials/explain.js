// Tells the gateway what a plugin tried in vain. From inside, a denial looks like an absence, so these are
// guesses: the gateway, which knows the grants, keeps the true ones and decides nothing by them.
import { AsyncLocalStorage } from 'node:async_hooks'
import { currentRequest, notify } from '../channel.js'

const MOST_PER_REQUEST = 64

/** @type {AsyncLocalStorage<boolean>} */
const muted = new AsyncLocalStorage()
/** @type {Set<string>} */
const outsideRequests = new Set()

/**
 * @template T
 * @param {() => T} action
 */
export const silently = action => muted.run(true, action)

/**
 * @param {'read' | 'write' | 'exec' | 'env' | 'host'} kind
 * @param {string} target
 */
export function explain(kind, target) {
  const request = currentRequest()
  const told = request ? (request.explained ??= new Set()) : outsideRequests
  const key = `${kind} ${target}`
  if (muted.getStore() || told.has(key) || told.size >= MOST_PER_REQUEST) return
  told.add(key)
  notify('denied', { kind, target: target.slice(0, 4096) })
}
