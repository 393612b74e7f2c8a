// Rows: dsh's unit of configuration. Each names a module and its config; patch files add and change them.
import { existsSync } from 'node:fs'
import path from 'node:path'
import { fileOf, packageName, readText } from '../modules/imports.js'
import { SCOPE, isShared, shared } from '../modules/shared.js'
import { isRecord } from '../mending/schemas.js'
import { messageOf, note } from '../notes.js'
import { BUILTIN_ROWS, PROFILE_ROWS, SERVICE_ROWS } from '../services/catalogue.js'
import { presetRowsOf } from './presets.js'

/**
 * @typedef {object} Row
 * @property {string} id
 * @property {string} name
 * @property {any} [config]
 * @property {any} [disabled]
 * @property {any} [inject]
 * @property {boolean} [group]
 * @property {unknown[]} [gates] the `disabled` of each group that it is in
 * @property {import('../modules/imports.js').Package} [bundle] the pinned package that brought it
 * @property {boolean} [entry] it stands for the main export of a package with no patch file
 * @property {string} [preset] the agent preset that it comes from
 * @property {string} [code] a dynamic plugin's body
 */

/** @type {Row[]} the rows that load now, in order; SERVICE_ROWS load when they are needed */
export const pluginRows = []

/** @type {any} the policy entry's `source` */
let sourcePackage
/** @type {Row[] | undefined} */
let ofPreset

/** The rows of the source's agent preset that its patch file does not load already. Read only when asked for. */
export function presetRows() {
  try {
    ofPreset ??= sourcePackage.root ? presetRowsOf(sourcePackage, readPatch) : []
  } catch (error) {
    note(`Its agent preset cannot be read: ${messageOf(error)}`)
    ofPreset = []
  }
  return ofPreset.filter(row => !pluginRows.some(({ name }) => name === row.name))
}

/** @param {unknown} id */
const findRow = id => pluginRows.find(row => row.id === id) ?? SERVICE_ROWS.find(row => row.id === id)

/** @param {string} file */
function readPatch(file) {
  const yaml = shared('js-yaml')
  const expression = new yaml.Type('tag:yaml.org,2002:js', {
    kind: 'scalar',
    construct: (/** @type {string} */ __jsExpr) => ({ __jsExpr }),
  })
  const items =
    yaml.load(readText(file), {
      schema: yaml.JSON_SCHEMA.extend(expression),
      filename: path.basename(file),
    }) ?? []
  if (!Array.isArray(items) || !items.every(isRecord))
    throw new Error(`${path.basename(file)} is not a list of patches`)
  return items
}

/** @param {import('../modules/imports.js').Package} bundle */
const patchesOf = ({ root, manifest }) =>
  [manifest.dsh?.bundle?.patch || []].flat().flatMap(file => readPatch(path.join(root, file)))

/**
 * @param {Row} row
 * @param {Row['bundle']} bundle
 */
function insert(row, bundle) {
  if (row.group && Array.isArray(row.config)) {
    const gates = [...(row.gates ?? []), row.disabled]
    for (const member of row.config) insert({ ...member, gates }, bundle)
    return
  }
  if (typeof row.name !== 'string') throw new Error(`the patch row "${row.id}" has no \`name\``)
  const present =
    SERVICE_ROWS.find(({ name }) => name === row.name) ??
    pluginRows.find(({ name, entry }) => entry && name === row.name)
  if (present) present.config = overlay(present.config, row.config)
  else pluginRows.push({ ...row, id: row.id ?? row.name, bundle })
}

/**
 * @param {any} patch
 * @param {Row['bundle']} bundle
 */
function applyPatch({ insert: rows, id, name: _, ...changes }, bundle) {
  if (rows) {
    for (const row of rows) insert(row, bundle)
    return
  }
  const target = findRow(id)
  if (!target) return note(`It changes dsh's row "${id}", which has no counterpart in its sandbox.`)
  if (target.bundle !== bundle)
    note(`It changes the row "${id}", which takes effect inside its own sandbox only.`)
  Object.assign(target, changes)
}

/**
 * @param {any} base
 * @param {any} changes
 */
const overlay = (base, changes) =>
  isRecord(base) && isRecord(changes) ? { ...base, ...changes } : (changes ?? base)

/**
 * The row for a package with no patches. One of dsh's own gets the id and config that dsh gives it.
 * @param {string} name
 * @returns {Row}
 */
const entryRow = name => ({
  id: name.replace(`${SCOPE}dsh-`, ''),
  ...[...BUILTIN_ROWS, ...PROFILE_ROWS].find(row => row.name === name),
  name,
  entry: true,
})

/**
 * A package in `with` that is there to be imported. It must not run as a plugin, even if it exports a function.
 * @param {any} candidate
 * @param {any} source
 */
function isLibrary({ name, manifest }, source) {
  if (!manifest || manifest.dsh) return false
  const wanted = { ...source.manifest?.peerDependencies, ...source.manifest?.devDependencies }
  const uses = Object.keys({ ...manifest.dependencies, ...manifest.peerDependencies })
  return Object.hasOwn(wanted, name) && !uses.some(used => used === 'cordis' || used.startsWith(SCOPE))
}

/**
 * @param {(import('../modules/imports.js').Package | {builtin: string} | {code: string})[]} packages
 * @param {unknown} config the policy's, for the first package's first row
 * @param {Record<string, {config?: unknown, disabled?: boolean}>} overrides the policy's `rows`
 */
export function planRows(packages, config, overrides) {
  /** @type {(() => void)[]} changes wait for every insertion, since `with` may bring their target */
  const changes = []
  /** @type {Row | undefined} */
  let first
  sourcePackage = packages[0]
  for (const source of packages) {
    if (source !== packages[0] && isLibrary(source, packages[0])) continue
    const patches = 'root' in source ? patchesOf(source) : []
    if ('code' in source) pluginRows.push({ id: 'dynamic', name: 'dynamic', code: source.code })
    else if ('builtin' in source) insertBuiltin(SCOPE + source.builtin.replace(SCOPE, ''))
    else if (!patches.length) pluginRows.push({ ...entryRow(source.name), bundle: source })
    else {
      for (const item of patches) {
        if (item.insert) applyPatch(item, source)
        else changes.push(() => applyPatch(item, source))
      }
      mendFormerName(source, packages)
    }
    if (source === packages[0]) first = pluginRows[0]
  }
  for (const change of changes) change()
  if (first) first.config = overlay(first.config, config)
  else if (isRecord(config) && Object.keys(/** @type {object} */ (config)).length)
    throw new Error('`config` is set, but the package adds no row to take it')
  for (const [id, override] of Object.entries(overrides)) {
    const row = findRow(id) ?? presetRows().find(candidate => candidate.id === id)
    if (!row)
      throw new Error(
        `\`rows\` names "${id}", but the rows are: ${[...pluginRows, ...SERVICE_ROWS].map(known => known.id).join(', ')}`,
      )
    row.config = overlay(row.config, override.config)
    if (typeof override.disabled === 'boolean') Object.assign(row, { disabled: override.disabled, gates: [] })
  }
}

/**
 * A package that was renamed or put in a scope may still load itself by its old name, which in dsh is
 * the name that it is installed under. That is the case when its rows name one package, found nowhere.
 * @param {import('../modules/imports.js').Package} bundle
 * @param {object[]} packages
 */
function mendFormerName(bundle, packages) {
  const rows = pluginRows.filter(row => row.bundle === bundle && !isShared(row.name))
  const [name, ...others] = new Set(rows.map(row => packageName(row.name)))
  if (!name || others.length || name.startsWith('.') || !(bundle.manifest.main || bundle.manifest.exports))
    return
  if (packages.some(source => 'name' in source && source.name === name)) return
  if (existsSync(path.join(bundle.root, 'node_modules', name))) return
  note(`Its patch file loads "${name}", which is taken to be the package itself, ${bundle.name}.`)
  for (const row of rows) {
    const subpath = row.name.slice(name.length)
    // A lone row may name the package as a subpath of the repository that holds it.
    row.name = rows.length > 1 || hasSubpath(bundle, `.${subpath}`) ? bundle.name + subpath : bundle.name
  }
}

/**
 * @param {import('../modules/imports.js').Package} bundle
 * @param {string} subpath
 */
function hasSubpath(bundle, subpath) {
  try {
    return Boolean(fileOf(bundle, subpath))
  } catch {
    return false
  }
}

/** @param {string} name */
function insertBuiltin(name) {
  if (![...pluginRows, ...SERVICE_ROWS].some(row => row.name === name)) pluginRows.push(entryRow(name))
}
