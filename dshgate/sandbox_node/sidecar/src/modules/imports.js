// Decides what a plugin's `import` and `require` reach.
import { existsSync, readFileSync } from 'node:fs'
import { createRequire, isBuiltin, registerHooks } from 'node:module'
import path from 'node:path'
import { pathToFileURL } from 'node:url'
import { importModule, runtimeFolder } from 'dshgate:boot'
import { exports as resolveExports } from 'resolve.exports'
import { absentExports, standIn } from '../mending/exports.js'
import { chunkName } from './chunk-name.js'
import { LENT } from './lent.js'
import { SCOPE, isShared, prepareBuiltin, shared } from './shared.js'

/** @typedef {{name: string, root: string, manifest: any}} Package */

/** No file is there, but plugins expect a path from `require.resolve`, and then import it. */
const SHARED_PATH = `${runtimeFolder}/shared/`
const SHARED_URL = pathToFileURL(SHARED_PATH).href
const HANDOVER = 'dshgate.shared'
/** The framework's names from before dsh took it into its scope. */
const FORMER_NAMES = new Set(['cordis', 'cosmokit', 'schemastery'])
const NOT_FOUND = new Set(['ERR_MODULE_NOT_FOUND', 'MODULE_NOT_FOUND'])

const requireFile = createRequire(`${runtimeFolder}/`)
/** @type {Map<string, Package>} the pinned packages of this sandbox, by name */
const pinned = new Map()
/** @type {Map<string, string>} the text of the module whose imports Node is resolving, by URL */
const sources = new Map()
/** @type {Map<string, string>} by a lent module's URL, that of the package whose library it runs on */
const borrowers = new Map()

/** @param {string} specifier */
export const packageName = specifier => specifier.split('/', specifier.startsWith('@') ? 2 : 1).join('/')

/**
 * @param {Package} owner
 * @param {string} subpath "." or "./name"
 * @returns {string} the file that dsh, which imports, would load
 */
export function fileOf({ root, manifest }, subpath) {
  const exported = manifest.exports && resolveExports(manifest, subpath, { conditions: ['module-sync'] })?.[0]
  return requireFile.resolve(path.join(root, exported || (subpath === '.' ? './' : subpath)))
}

/**
 * @param {string} root a package's folder
 * @param {string} name
 */
export const canImport = (root, name) => pinned.has(name) || existsSync(path.join(root, 'node_modules', name))

/** @param {string} specifier */
const exportsOf = specifier => (isShared(specifier) ? shared(specifier) : {})

/**
 * @param {string} specifier
 * @param {string | undefined} parentURL
 */
function toShared(specifier, parentURL) {
  const absent = absentExports(sources.get(parentURL ?? '') ?? '', specifier, exportsOf(specifier))
  return {
    url: SHARED_URL + specifier + (absent.length ? `?${absent}` : ''),
    format: 'module',
    shortCircuit: true,
  }
}

/**
 * @param {string} specifier
 * @param {string} source the text of the module that imports it
 * @returns {string | undefined} the URL of dshgate's copy, if that has what is imported and its library is here
 */
function lend(specifier, source) {
  const library = LENT.get(specifier)
  const borrower = library && [...pinned.values()].find(({ root }) => canImport(root, library))
  if (!borrower || absentExports(source, specifier, LENT_EXPORTS[specifier]).length) return undefined
  const url = pathToFileURL(`${runtimeFolder}/${chunkName(specifier)}.mjs`).href
  borrowers.set(url, pathToFileURL(`${borrower.root}/package.json`).href)
  return url
}

/** @type {import('node:module').ResolveHookSync} */
function resolve(specifier, context, next) {
  prepareBuiltin(specifier)
  const prefix = [SHARED_URL, SHARED_PATH].find(start => specifier.startsWith(start))
  if (prefix) return toShared(specifier.slice(prefix.length), undefined)
  if (/^[./#]|:/.test(specifier) || isBuiltin(specifier)) return next(specifier, context)
  const name = packageName(specifier)
  const owner = pinned.get(name)
  if (!owner && name.startsWith(SCOPE) && isShared(specifier)) return toShared(specifier, context.parentURL)
  if (!owner && name.startsWith(SCOPE) && specifier === `${name}/package.json`) {
    const file = `${runtimeFolder}/${chunkName(specifier)}`
    if (existsSync(file)) return { url: pathToFileURL(file).href, format: 'json', shortCircuit: true }
  }
  if (specifier === 'cordis') return toShared(SCOPE + specifier, context.parentURL)
  try {
    const parentURL = borrowers.get(context.parentURL ?? '')
    return next(specifier, parentURL ? { ...context, parentURL } : context)
  } catch (error) {
    if (!NOT_FOUND.has(/** @type {any} */ (error).code)) throw error
    if (owner)
      return {
        url: pathToFileURL(fileOf(owner, `.${specifier.slice(name.length)}`)).href,
        shortCircuit: true,
      }
    if (isShared(specifier)) return toShared(specifier, context.parentURL)
    if (FORMER_NAMES.has(specifier)) return toShared(SCOPE + specifier, context.parentURL)
    const source = sources.get(context.parentURL ?? '') ?? ''
    const lent = lend(specifier, source)
    if (lent) return { url: lent, format: 'module', shortCircuit: true }
    // dsh's installation holds far more packages, and a plugin may need this one for a single feature.
    if (name.startsWith(`${SCOPE}dsh-`) && absentExports(source, specifier, {}).length)
      return toShared(specifier, context.parentURL)
    const cure = name.startsWith(SCOPE)
      ? `dshgate's copy of dsh ${DSH_VERSION} does not have it; add the package to \`with\``
      : "install the package's dependencies and pin it again, or add that one to `with`"
    Object.assign(/** @type {Error} */ (error), {
      message: `cannot find "${specifier}", which ${context.parentURL} imports: ${cure}`,
    })
    throw error
  }
}

/**
 * A module that hands over a shared module's exports.
 * @param {string} url
 */
function facade(url) {
  const [specifier, absent] = url.slice(SHARED_URL.length).split('?')
  const names = [...Object.keys(exportsOf(specifier)), ...(absent?.split(',') ?? [])]
  const fields = [...new Set(names)].filter(name => name !== '__esModule' && name !== 'default')
  return `const m = globalThis[Symbol.for('${HANDOVER}')](${JSON.stringify(specifier)}, ${JSON.stringify(absent)})
    const {${fields.map((name, index) => `${JSON.stringify(name)}: v${index}`)}} = m
    export {${fields.map((name, index) => `v${index} as ${JSON.stringify(name)}`)}}
    export default m.default ?? m
    ${specifier === `${SCOPE}schemastery` ? 'const z = m.default; export {z as "module.exports"}' : ''}`
}

/**
 * @param {Package[]} packages
 * @param {(source: string) => void} inspect is shown each file of the packages' own code before it runs
 */
export function interceptImports(packages, inspect) {
  for (const entry of packages) pinned.set(entry.name, entry)
  Object.defineProperty(globalThis, Symbol.for(HANDOVER), {
    value: (/** @type {string} */ specifier, /** @type {string | undefined} */ absent) => ({
      ...exportsOf(specifier),
      ...Object.fromEntries(
        absent?.split(',').map(name => [name, standIn(specifier, name, isShared(specifier))]) ?? [],
      ),
    }),
  })
  registerHooks({
    resolve,
    load(url, context, next) {
      if (url.startsWith(SHARED_URL)) return { format: 'module', source: facade(url), shortCircuit: true }
      const loaded = next(url, context)
      if (loaded.source && !url.includes('/node_modules/')) {
        const source = String(loaded.source)
        inspect(source)
        sources.set(url, source)
        setImmediate(() => sources.delete(url))
      }
      return loaded
    },
  })
}

/**
 * @param {string} file
 * @returns {Promise<any>}
 */
export async function importFile(file) {
  try {
    return requireFile(file) // starts sooner than import(), which wakes the thread pool
  } catch (error) {
    if (/** @type {any} */ (error)?.code !== 'ERR_REQUIRE_ASYNC_MODULE') throw error
    return importModule(pathToFileURL(file).href)
  }
}

/**
 * Loads the module that a patch row names.
 * @param {string} specifier
 * @param {Package | undefined} bundle the package whose row it is
 */
export async function importRow(specifier, bundle) {
  const name = packageName(specifier)
  const owner = pinned.get(name)
  const subpath = `.${specifier.slice(name.length)}`
  if (owner) return importFile(fileOf(owner, subpath))
  if (isShared(specifier)) return shared(specifier)
  if (!bundle) throw new Error(`dshgate has no built-in plugin named ${specifier.replace(SCOPE, '')}`)
  if (specifier.startsWith('.')) return importFile(requireFile.resolve(path.join(bundle.root, specifier)))
  const root = path.join(bundle.root, 'node_modules', name)
  if (existsSync(root)) return importFile(fileOf(readPackage(name, root), subpath))
  throw new Error(
    `its patch file loads "${specifier}", which is neither among its dependencies nor in \`with\``,
  )
}

/** @param {string} file */
export const readText = file => readFileSync(file, 'utf8').replace(/^\uFEFF/, '')

/**
 * @param {string} name used where the package states none
 * @param {string} root
 * @returns {Package}
 */
export function readPackage(name, root) {
  const file = path.join(root, 'package.json')
  const manifest = existsSync(file) ? JSON.parse(readText(file)) : {}
  return { name: manifest.name ?? name, root, manifest }
}
