// Settings that last in the plugin's home. The policy's `settings` win over what is stored.
import { Service } from '@deepseek-ai/cordis'
import Settings, { installSettingsSection } from '@deepseek-ai/dsh-settings'
import { given, interpolate } from '../loading/values.js'
import { isRecord } from '../mending/schemas.js'
import { readDocument, storeInDocument } from './home-document.js'

const FILE = 'settings.yaml'
/** The namespaces whose schema cannot say which values are secret. */
const opaque = new Set()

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

/**
 * dsh calls a settings schema, as schemastery allows. Any other standard schema is given that shape.
 * @param {any} schema
 */
function callable(schema) {
  if (typeof schema === 'function' || !schema?.['~standard']) return schema
  const parse = (/** @type {unknown} */ section) => {
    const { value, issues } = schema['~standard'].validate(section ?? {})
    if (issues)
      throw new Error(
        issues.map((/** @type {any} */ issue) => `${issue.path?.join('.')}: ${issue.message}`).join('; '),
      )
    return value
  }
  return Object.assign(parse, { toJSON: () => ({}), opaque: true })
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
    schema = callable(schema)
    if (schema?.opaque) opaque.add(namespace)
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
    return Object.fromEntries(
      this.describe({ redactSecrets: true }).map(({ ns, value }) => [ns, opaque.has(ns) ? {} : value]),
    )
  }
}
