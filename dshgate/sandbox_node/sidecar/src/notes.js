// What a deployer should know about a plugin, for `add` and `check` to show.

/** @type {Set<string>} */
export const notes = new Set()
const MOST_NOTES = 64

/** @param {string} sentence */
export function note(sentence) {
  if (notes.size < MOST_NOTES) notes.add(sentence)
}

/**
 * The error for an operation that dsh has and a gateway cannot have.
 * @param {string} operation
 * @param {string} reason
 */
export const unsupported = (operation, reason) =>
  new Error(`${operation} is not available under dshgate: ${reason}`)

/** @param {any} error anything that a plugin can throw */
export const messageOf = error => String(error?.message ?? error)
