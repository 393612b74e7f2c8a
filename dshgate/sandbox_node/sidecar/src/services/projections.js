// dsh's session projections, which also take the definitions of release 0.1.1.
import Projections from '@deepseek-ai/dsh-session-projection'

/** A projection with no `wire` shows nothing; its state is read with `stateOf`. */
const NO_VIEW = { viewSchema: { parse() {} }, view() {} }

export default class MendingProjections extends Projections {
  /**
   * @override
   * @param {any} definition
   */
  register(definition) {
    if (definition.view) return super.register(definition)
    const wire = definition.wire ?? NO_VIEW
    return super.register({ ...definition, schema: wire.viewSchema, view: state => wire.view(state) })
  }

  /**
   * @param {import('@deepseek-ai/dsh-session').Session} session
   * @param {string} key
   */
  stateOf(session, key) {
    const registry = /** @type {any} */ (this)
    const registration = registry.registrations.get(key)
    return registration && registry.cellFor(registration, session).state
  }
}
