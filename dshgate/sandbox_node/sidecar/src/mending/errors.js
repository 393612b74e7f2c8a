// Why an operation failed. dsh shows only an error's message, and `fetch` keeps its reason in `cause`.
import { messageOf } from '../notes.js'

const MOST_CAUSES = 4
const LONGEST_CAUSE = 500

/** @param {any} cause a failed connection to several addresses has no message of its own */
const textOfCause = cause =>
  (cause instanceof AggregateError && !cause.message ? cause.errors[0] : cause)?.message ?? cause

/**
 * The error's message, then those of its causes that it does not quote already.
 * @param {any} error anything that a plugin can throw
 */
export function reasonOf(error) {
  let reason = messageOf(error)
  for (let cause = error?.cause, depth = 0; cause && depth < MOST_CAUSES; cause = cause.cause, depth++) {
    const text = textOfCause(cause)
    const said = typeof text === 'string' ? text.slice(0, LONGEST_CAUSE) : ''
    if (!reason.includes(said)) reason += `: ${said}`
  }
  return reason
}

/**
 * The same kind of error, for dsh to read its code from, with its causes in its message. The plugin's own
 * is left alone: it may be frozen, or thrown again.
 * @param {any} error
 */
export const withCauses = error =>
  error?.cause ? Object.create(error, { message: { value: reasonOf(error) } }) : error
