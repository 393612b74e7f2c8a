// The only file that Node compiles from source. Everything else comes with a compile cache made at build time.
const fs = require('node:fs')
const vm = require('node:vm')

/**
 * Runs one of the bundles beside this file, each of which is a function expression, and returns its exports.
 * @param {string} name
 * @param {(specifier: string) => unknown} requireFromChunk
 */
function runChunk(name, requireFromChunk) {
  const filename = `${__dirname}/${name}.cjs`
  const cachedData = fs.existsSync(`${filename}.cache`) ? fs.readFileSync(`${filename}.cache`) : undefined
  const chunk = { exports: {} }
  new vm.Script(fs.readFileSync(filename, 'utf8'), { filename, cachedData }).runInThisContext()(
    chunk,
    chunk.exports,
    requireFromChunk,
  )
  return chunk.exports
}

/**
 * A cached script cannot use `import()` itself.
 * @param {string} url
 */
const importModule = url => import(url)

/** @type {(specifier: string) => unknown} */
let requireShared = require

/**
 * Gives main.cjs the loader of shared modules, which is defined inside it.
 * @param {typeof requireShared} loader
 */
function setRequire(loader) {
  requireShared = loader
}

module.exports = { runChunk, importModule, setRequire, runtimeFolder: __dirname }
runChunk(require.main === module ? 'main' : 'worker', specifier =>
  specifier === 'dshgate:boot' ? module.exports : requireShared(specifier),
)
