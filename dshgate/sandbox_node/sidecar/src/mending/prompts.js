// Prompt sections in their older shapes, and whose each one is.
import { isPlugins, systemPrompt } from '../framework.js'

const AFTER_THE_PERSONA = 100

/** The sections and contexts of dsh's own services. They describe dsh, so the host does not get them. */
export const frameworkSections = new Set(['harness:identity', 'deployment:persona'])

export function mendPrompts() {
  for (const kind of /** @type {const} */ (['section', 'context'])) {
    const register = systemPrompt[kind]
    systemPrompt[kind] = function (/** @type {any} */ given) {
      let name = given.name ?? given.id
      if (!isPlugins(/** @type {any} */ (this).ctx)) frameworkSections.add(name)
      // An agent preset's rows replace dsh's sections by taking their names.
      else if (frameworkSections.has(name)) name = `plugin:${name}`
      return register.call(this, {
        ...given,
        name,
        order: given.order ?? AFTER_THE_PERSONA,
        text: given.text ?? given.content ?? '',
      })
    }
  }
}
