// Fills in what a row leaves open: `!!js` expressions and the policy's `${SECRET}` references.
import { root } from '../framework.js'
import { isRecord } from '../mending/schemas.js'
import { shared } from '../modules/shared.js'
import { pluginRows } from './rows.js'

/** What the gateway said in `load`. */
export const given = {
  workspace: '/',
  settleMs: 0,
  /** @type {Record<string, string>} placeholders, or values where the policy reveals them */
  secrets: {},
  /** @type {Record<string, unknown>} */
  settings: {},
}

/** @param {string[]} parts */
export const dshHomePath = (...parts) => shared('@deepseek-ai/dsh-home-paths').dshHomePath(...parts)

/**
 * A row as dsh's loader shows it.
 * @param {import('./rows.js').Row} row
 */
export const entryOf = ({ id, name, config, disabled }) => ({
  id,
  disabled,
  options: { id, name, config, disabled },
  evaluate,
})

export const loaderEntries = () => pluginRows.map(entryOf).values()

/**
 * @param {string} expression
 * @returns {unknown}
 */
const evaluate = expression =>
  new Function('ctx', 'dshHomePath', 'loader', 'expression', 'with (ctx) return eval(expression)')(
    root,
    dshHomePath,
    { entries: loaderEntries },
    expression,
  )

/**
 * @param {any} value
 * @returns {any}
 */
export function interpolate(value) {
  if (typeof value === 'string')
    return value.replace(/\$\{(\w+)\}/g, (whole, name) =>
      Object.hasOwn(given.secrets, name) ? given.secrets[name] : whole,
    )
  if (Array.isArray(value)) return value.map(interpolate)
  if (!isRecord(value)) return value
  if ('__jsExpr' in value) return evaluate(value.__jsExpr)
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, interpolate(item)]))
}
