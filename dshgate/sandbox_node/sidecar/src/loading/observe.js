// Keeps track of what the plugins have set up. It informs the manifest; the gateway decides what takes effect.
import { FiberState, isPlugins, root } from '../framework.js'
import { lifecycleListener } from '../mending/plugins.js'

/** @typedef {import('@deepseek-ai/cordis').Fiber} Fiber */

/** @type {Set<Fiber>} the plugins' live fibers, nested ones included */
export const fibers = new Set()
/** @type {Set<Fiber>} those, and the fibers of services that take time to start */
const allFibers = new Set()

export function observe() {
  root.on('internal/plugin', fiber => {
    const change = fiber.uid === null ? 'delete' : 'add'
    allFibers[change](fiber)
    if (!isPlugins(fiber.ctx)) return
    fibers[change](fiber)
    // As under dsh's loader, a nested plugin belongs to its parent's row.
    const { entry } = /** @type {any} */ (fiber.parent.fiber)
    if (entry) Object.assign(fiber, { entry })
  })
  root.on('internal/listener', function (/** @type {any} */ event, /** @type {any} */ listener) {
    return /** @type {any} */ (lifecycleListener(this, event, listener))
  })
}

/**
 * Resolves when no fiber is starting or stopping.
 * @param {(fiber: Fiber) => boolean} [among]
 */
export async function quiet(among = () => true) {
  for (let busy; (busy = [...allFibers].find(fiber => fiber.inertia && among(fiber)));) await busy.inertia
}

/** @param {Fiber} fiber */
export const missingServices = fiber =>
  Object.keys(fiber.inject).filter(name => !fiber.ctx.reflect._getImpl(name))

/** @param {Fiber} fiber */
export const registeredAnything = fiber => fiber.state === FiberState.pending || fiber.getEffects().length > 0

/** Cordis's label for each live registration, such as `tools.guard()` or `ctx.on("session/event")`. */
export function effectLabels() {
  /** @type {(effect: any) => string[]} */
  const labels = effect => [effect.label, ...effect.children.flatMap(labels)]
  return new Set([...fibers].flatMap(fiber => fiber.getEffects()).flatMap(labels))
}
