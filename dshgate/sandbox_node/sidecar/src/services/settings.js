// Settings that last in the plugin's home. The policy's `settings` win over what is stored.
import { Service } from '@deepseek-ai/cordis'
import Settings, { installSettingsSection } from '@deepseek-ai/dsh-settings'
import { given, interpolate } from '../loading/values.js'
import { isRecord } from '../mending/schemas.js'
import { readDocument, storeInDocument } from './home-document.js'

const FILE = 'settings.yaml'

/**
 * @param {any} under
 * @param {any} over
 * @returns {any}
 */
function merge(under, over) {
  if (!isRecord(under) || !isRecord(over)) return over === undefined ? under : over
  return {
    ...under,
    ...Object.fromEntries(Object.entries(over).map(([key, value]) => [key, merge(under[key], value)])),
  }
}

export default class HomeSettings extends Settings {
  writable = true

  /** @param {import('@deepseek-ai/cordis').Context} ctx */
  constructor(ctx) {
    super(ctx)
    this.publish(readDocument(FILE)) // now, since a plugin may register in this same turn
  }

  /** @override */
  async *[Service.init]() {}

  /** @override */
  async load() {
    return readDocument(FILE)
  }

  /**
   * @override
   * @param {string} namespace
   * @param {unknown} section
   */
  async persist(namespace, section) {
    storeInDocument(FILE, namespace, section)
  }

  /**
   * The policy's values join at validation, which every read passes through, so they are never stored.
   * @override
   * @param {any} namespace
   * @param {any} schema
   * @param {any} [options]
   * @returns {any}
   */
  register(namespace, schema, options) {
    const forced = interpolate(given.settings[namespace])
    const withForced = new Proxy(schema, { apply: (_, __, [value]) => schema(merge(value, forced)) })
    return super.register(namespace, forced ? withForced : schema, options)
  }

  /**
   * Later releases' name for `installSettingsSection`.
   * @param {Parameters<typeof installSettingsSection>} args
   */
  installSection(...args) {
    installSettingsSection(...args)
  }

  /** Each namespace's values, less those that its schema marks as secret. */
  summary() {
    return Object.fromEntries(this.describe({ redactSecrets: true }).map(({ ns, value }) => [ns, value]))
  }
}
