// A YAML mapping in the plugin's own dsh home, where dsh would keep it.
import fs from 'node:fs'
import path from 'node:path'
import { silently } from '../denials/explain.js'
import { dshHomePath } from '../loading/values.js'
import { readText } from '../modules/imports.js'
import { shared } from '../modules/shared.js'

/**
 * @param {string} name
 * @returns {Record<string, any>}
 */
export function readDocument(name) {
  const file = dshHomePath(name)
  if (!silently(() => fs.existsSync(file))) return {}
  const yaml = shared('js-yaml')
  return yaml.load(readText(file), { schema: yaml.JSON_SCHEMA, filename: file }) ?? {}
}

/**
 * @param {string} name
 * @param {string} key
 * @param {unknown} value undefined removes the key
 */
export function storeInDocument(name, key, value) {
  const file = dshHomePath(name)
  // Another gateway may share this home, and every sandbox has the same pid.
  const draft = `${file}.${crypto.randomUUID()}`
  fs.mkdirSync(path.dirname(file), { recursive: true })
  fs.writeFileSync(
    draft,
    shared('js-yaml').dump({ ...readDocument(name), [key]: value }, { skipInvalid: true }),
    { mode: 0o600 },
  )
  fs.renameSync(draft, file)
}
