// Bundles the sidecar into the folder given: boot.cjs, main.cjs, and one chunk for each shared module.
import fs from 'node:fs'
import path from 'node:path'
import esbuild from 'esbuild'
import { chunkName } from '../src/modules/chunk-name.js'
import { LENT } from '../src/modules/lent.js'
import { BUILTIN_ROWS } from '../src/services/catalogue.js'
import { writeCaches } from './caches.js'
import { writeLicences } from './licences.js'

const SCOPE = '@deepseek-ai/'
/** What every sandbox needs, and so is part of main.cjs. */
const CORE = [
  'cordis',
  'cosmokit',
  'schemastery',
  'dsh-agent',
  'dsh-llm',
  'dsh-scope',
  'dsh-session',
  'dsh-system-prompt',
  'dsh-timeout',
  'dsh-tools',
].map(name => SCOPE + name)
/** Libraries that dsh's installation leaves within a plugin's reach, and that several chunks use. */
const LIBRARIES = ['js-yaml', 'yaml', 'zod']
/** Exports that serve dsh's browser or its own tests. */
const UNSHARED_EXPORT = /^\.\/(client|invariant|remote|typert|package\.json|.*\*)$/
/** Native add-ons that first-party packages import, and what stands in their place. */
const ADD_ONS = { koffi: './src/services/no-add-on.js', 'node-pty': './src/services/no-add-on.js' }

/** @param {string} folder */
const manifestOf = folder => JSON.parse(fs.readFileSync(path.join(folder, 'package.json'), 'utf8'))

const outdir = process.argv[2]
const { dependencies } = manifestOf('.')
const shared = Object.keys(dependencies)
  .filter(name => name.startsWith(SCOPE) && !LENT.has(name))
  .flatMap(specifiersOf)
  .concat(LIBRARIES)

/** @param {string} name */
function specifiersOf(name) {
  const subpaths = Object.keys(manifestOf(`node_modules/${name}`).exports ?? {})
  return [
    name,
    ...subpaths
      .filter(key => key.startsWith('./') && !UNSHARED_EXPORT.test(key))
      .map(key => name + key.slice(1)),
  ]
}

/**
 * Leaves shared modules to the sidecar's own `require`, so that a sandbox has one copy of each.
 * @param {string[]} inlined
 * @returns {esbuild.Plugin}
 */
const sharing = inlined => ({
  name: 'sharing',
  setup(build) {
    build.onResolve({ filter: /^[^./]/ }, ({ path: name, kind, namespace }) => {
      if (kind === 'entry-point' || !shared.includes(name) || inlined.includes(name)) return undefined
      return namespace === 'shared' ? { external: true } : { path: name, namespace: 'shared' }
    })
    // Imported directly from a file of a "type": "module" package, `default` would be the whole module.
    build.onLoad({ filter: /./, namespace: 'shared' }, ({ path: name }) => ({
      contents: `export * from '${name}'; export { default } from '${name}'`,
    }))
    // Some packages read their own version from a package.json that a bundle does not have.
    build.onLoad({ filter: /@deepseek-ai\/[^/]+\/lib\/.*\.js$/, namespace: 'file' }, ({ path: file }) => {
      const { version } = manifestOf(file.slice(0, file.lastIndexOf('/lib/')))
      const lookup = /createRequire\(import\.meta\.url\)\(["'][./]+\/package\.json["']\)/
      return { contents: fs.readFileSync(file, 'utf8').replace(lookup, JSON.stringify({ version })) }
    })
  },
})

/**
 * @param {Record<string, string>} entryPoints
 * @param {string[]} inlined
 * @param {Record<string, string>} [define]
 * @returns {Promise<string[]>} the files that went in
 */
async function bundle(entryPoints, inlined, define) {
  const { metafile } = await esbuild.build({
    entryPoints,
    outdir,
    bundle: true,
    platform: 'node',
    format: 'cjs',
    target: 'node24',
    outExtension: { '.js': '.cjs' },
    mainFields: ['module', 'main'],
    alias: ADD_ONS,
    external: ['dshgate:boot'],
    // Names stay: Cordis names plugins after their classes, and stacks reach the plugin's log.
    minifyWhitespace: true,
    minifySyntax: true,
    lineLimit: 160,
    legalComments: 'none',
    supported: { 'dynamic-import': false },
    logOverride: { 'empty-import-meta': 'error' },
    banner: { js: '(function (module, exports, require) {"use strict";' },
    footer: { js: '})' },
    plugins: [sharing(inlined)],
    define,
    metafile: true,
  })
  return Object.keys(metafile.inputs)
}

/** @param {string} name */
async function lend(name) {
  const { metafile } = await esbuild.build({
    entryPoints: [`node_modules/${name}/lib/index.js`],
    outfile: path.join(outdir, `${chunkName(name)}.mjs`),
    format: 'esm',
    minifyWhitespace: true,
    lineLimit: 160,
    metafile: true,
  })
  return { name, inputs: Object.keys(metafile.inputs), exports: Object.values(metafile.outputs)[0].exports }
}

const lent = await Promise.all([...LENT.keys()].map(lend))
const chunks = shared.filter(name => !CORE.includes(name))
const release = dependencies[`${SCOPE}dsh-tools`]
const constants = {
  SHARED_MODULES: JSON.stringify(shared),
  LENT_EXPORTS: JSON.stringify(
    Object.fromEntries(
      lent.map(({ name, exports }) => [name, Object.fromEntries(exports.map(key => [key, true]))]),
    ),
  ),
  DSH_VERSION: JSON.stringify(release),
}
const inputs = await Promise.all([
  bundle({ main: './src/main.js', worker: './src/worker.js' }, CORE, constants),
  bundle(Object.fromEntries(chunks.map(name => [chunkName(name), name])), []),
])
fs.copyFileSync('src/boot.cjs', path.join(outdir, 'boot.cjs'))
// The gateway leaves shared packages out of what it pins, and checks `builtin:` names, by this file.
const packages = {
  shared: Object.fromEntries(
    shared.filter(name => name in dependencies).map(name => [name, dependencies[name]]),
  ),
  builtin: Object.fromEntries(BUILTIN_ROWS.map(({ name }) => [name.replace(SCOPE, ''), dependencies[name]])),
}
fs.writeFileSync(path.join(outdir, 'packages.json'), JSON.stringify(packages, null, 2))
// Plugins read these to learn which release they run on.
for (const [name, version] of [...Object.entries(packages.shared), [`${SCOPE}dsh`, release]]) {
  if (name.startsWith(SCOPE))
    fs.writeFileSync(path.join(outdir, chunkName(`${name}/package.json`)), JSON.stringify({ name, version }))
}
writeLicences([...inputs.flat(), ...lent.flatMap(one => one.inputs)], path.join(outdir, 'LICENSES.txt'))
await writeCaches(outdir, chunks)
