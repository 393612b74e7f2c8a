// The only file that Node compiles from source. Everything else comes with a compile cache made at build time.
const fs = require('node:fs')
const vm = require('node:vm')

/**
 * Runs one of the bundles beside this file, and returns its exports.
 * @param {string} name
 * @param {(specifier: string) => unknown} requireFromChunk
 */
export function runChunk(name, requireFromChunk) {
  const filename = `${__dirname}/${name}.cjs`
  const cachedData = fs.existsSync(`${filename}.cache`) ? fs.readFileSync(`${filename}.cache`) : undefined
  const source = `(function (module, exports, require) {${fs.readFileSync(filename, 'utf8')}\n})`
  const chunk = { exports: {} }
  new vm.Script(source, { filename, cachedData }).runInThisContext()(chunk, chunk.exports, requireFromChunk)
  return chunk.exports
}

/**
 * A cached script cannot use `import()` itself.
 * @param {string} url
 */
export const importModule = url => import(url)

/** @type {(specifier: string) => unknown} */
let requireShared = require

/**
 * Gives main.cjs the loader of shared modules, which is defined inside it.
 * @param {typeof requireShared} loader
 */
export function setRequire(loader) {
  requireShared = loader
}

export const runtimeFolder = __dirname

const boot = { runChunk, importModule, setRequire, runtimeFolder }
runChunk('main', specifier => (specifier === 'dshgate:boot' ? boot : requireShared(specifier)))
