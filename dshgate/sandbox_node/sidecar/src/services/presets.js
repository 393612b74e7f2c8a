// dsh's permission presets. Guards read the session's preset to learn whether they are on; it changes no grant.
import Presets from '@deepseek-ai/dsh-permission-presets'

export default class NamedPresets extends Presets {
  /** @override */
  static inject = ['approval', 'sandboxPolicy', 'sessions']

  /**
   * @param {any} ctx
   * @param {any} config
   */
  constructor(ctx, config) {
    // dsh asks its confining shell for the mode. And `/permission` is left out: it would seem to change the grants.
    const shell = { sandboxMode: ctx.sandboxPolicy.defaultMode }
    super(ctx.isolate('commands').extend({ shell }), config)
  }
}
