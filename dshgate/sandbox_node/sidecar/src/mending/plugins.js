// Every export shape of a plugin, brought to the one that Cordis runs in full.
import { isRecord } from './schemas.js'

/**
 * @typedef {object} Plugin
 * @property {string} [name]
 * @property {Record<string, unknown>} inject
 * @property {string[]} optional
 * @property {any} [Config]
 * @property {any} apply
 * @property {boolean} bare it is a function with no sign of being meant as a plugin
 */

/** Events of older Cordis releases, and what they mean now. */
const LIFECYCLE = {
  ready: (/** @type {any} */ ctx, /** @type {Function} */ listener) => {
    ctx.fiber.await().then(
      () => listener(),
      () => {},
    )
    return () => {}
  },
  dispose: (/** @type {any} */ ctx, /** @type {Function} */ listener) => ctx.effect(() => () => listener()),
}

/**
 * @param {any} ctx
 * @param {string | symbol} event
 * @param {Function} listener
 * @returns {Function | undefined} a disposer, if the event is one of the old ones
 */
export const lifecycleListener = (ctx, event, listener) =>
  Object.hasOwn(LIFECYCLE, event)
    ? LIFECYCLE[/** @type {keyof typeof LIFECYCLE} */ (event)](ctx, listener)
    : undefined

/**
 * The services that a plugin must have. Optional ones start when they are first used.
 * @param {any} inject
 * @returns {Record<string, unknown>}
 */
export function requiredServices(inject) {
  if (typeof inject === 'string') return requiredServices([inject])
  if (Array.isArray(inject))
    return Object.fromEntries(inject.filter(name => !name.endsWith('?')).map(name => [name, null]))
  if (!isRecord(inject)) return {}
  if (Array.isArray(inject.required) || Array.isArray(inject.optional))
    return requiredServices(inject.required)
  /** @type {Record<string, unknown>} */
  const services = {}
  for (const name in inject)
    if (inject[name] !== false && inject[name]?.required !== false)
      services[name] = isRecord(inject[name]) ? inject[name] : null
  return services
}

/**
 * The services that an older `inject` calls optional.
 * @param {any} inject
 * @returns {string[]}
 */
export const optionalServices = inject => (Array.isArray(inject?.optional) ? inject.optional : [])

/** @param {any} candidate */
const isApplicable = candidate => typeof candidate === 'function' || typeof candidate?.apply === 'function'

/** @param {Function} candidate */
const isClass = candidate =>
  /^class\b/.test(Function.prototype.toString.call(candidate)) ||
  Object.getOwnPropertyNames(candidate.prototype ?? {}).length > 1

/**
 * Cordis calls a plain function with `new`, which drops its disposer and does not await its promise;
 * and it fails a plugin that returns anything but an effect.
 * @param {Function} apply
 * @param {unknown} self
 */
function asArrow(apply, self) {
  /** @param {any} value */
  const effectOf = value =>
    typeof value === 'function' || typeof value?.next === 'function' ? value : undefined
  return (/** @type {unknown} */ ctx, /** @type {unknown} */ config) => {
    const returned = apply.call(self, ctx, config)
    return typeof returned?.then === 'function' && typeof returned !== 'function'
      ? returned.then(effectOf)
      : effectOf(returned)
  }
}

/**
 * @param {any} exports a module's
 * @returns {Plugin | undefined}
 */
export function pluginOf(exports) {
  const plugin = [exports?.default?.default, exports?.default, exports].find(isApplicable)
  if (!plugin) return undefined
  const callback = typeof plugin === 'function' && !Object.hasOwn(plugin, 'apply') ? plugin : plugin.apply
  const inject = plugin.inject ?? exports.inject ?? plugin.using
  const Config = plugin.Config ?? exports.Config
  return {
    name: plugin.name,
    inject: requiredServices(inject),
    optional: optionalServices(inject),
    Config: Config?.['~standard'] ? Config : undefined,
    apply: isClass(callback) ? callback : asArrow(callback, plugin),
    bare: callback === plugin && !inject && !Config,
  }
}
