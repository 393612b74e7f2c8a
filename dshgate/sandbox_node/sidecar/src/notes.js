// What a deployer should know about a plugin, for `add` and `check` to show.

/** @type {Set<string>} */
export const notes = new Set()
const MOST_NOTES = 64

/** @param {string} sentence */
export function note(sentence) {
  if (notes.size < MOST_NOTES) notes.add(sentence)
}

class Unsupported extends Error {}

/**
 * In dsh these operations never throw, so plugins run them from timers and listeners with nothing to catch.
 * @param {unknown} error
 */
function outliveUnsupported(error) {
  console.error(error)
  if (!(error instanceof Unsupported) && process.listenerCount('uncaughtException') === 1) process.exit(1)
}

/**
 * The error for an operation that dsh has and a gateway cannot have.
 * @param {string} operation
 * @param {string} reason
 */
export function unsupported(operation, reason) {
  process.off('uncaughtException', outliveUnsupported).on('uncaughtException', outliveUnsupported)
  return new Unsupported(`${operation} is not available under dshgate: ${reason}`)
}

/** @param {any} error anything that a plugin can throw */
export const messageOf = error => String(error?.message ?? error)
