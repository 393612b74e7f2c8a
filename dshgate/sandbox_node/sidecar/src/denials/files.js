// Notices file operations that fail as a missing grant would make them fail.
import path from 'node:path'
import { fileURLToPath } from 'node:url'
import { explain } from './explain.js'

/** @typedef {(args: any[]) => void} Report */

const fs = process.getBuiltinModule('node:fs')
const REFUSALS = new Set(['ENOENT', 'EACCES', 'EROFS', 'EPERM'])
const { O_WRONLY, O_RDWR, O_CREAT, W_OK } = fs.constants
const { existsSync } = fs
const SEARCH_PATH = new Set(process.env.PATH?.split(':'))

/** @param {any} error */
export const isRefusal = error => REFUSALS.has(error?.code)

/**
 * @param {'read' | 'write'} kind
 * @param {unknown} file
 */
function explainPath(kind, file) {
  if (file instanceof URL) file = fileURLToPath(file)
  if (typeof file !== 'string' && !Buffer.isBuffer(file)) return
  const target = path.resolve(String(file))
  if (!target.startsWith('/dshgate/')) explain(kind, target)
}

/** @type {Report} */
const read = ([file]) => explainPath('read', file)
/** @type {Report} To look for a file in a folder of PATH is to look for a program. */
const probe = ([file]) =>
  typeof file === 'string' && SEARCH_PATH.has(path.dirname(file)) && !file.startsWith('/dshgate/')
    ? explain('exec', path.basename(file))
    : read([file])
/** @type {Report} */
const write = ([file]) => explainPath('write', file)
/** @type {Report} */
const copy = ([from, to]) => (existsSync(from) ? explainPath('write', to) : explainPath('read', from))

/** @type {Record<string, Report>} what each operation needed, given its arguments */
const OPERATIONS = {
  ...Object.fromEntries(
    ['readFile', 'readdir', 'opendir', 'readlink', 'realpath', 'statfs'].map(name => [name, read]),
  ),
  ...Object.fromEntries(
    [
      'writeFile',
      'appendFile',
      'truncate',
      'mkdir',
      'mkdtemp',
      'rm',
      'rmdir',
      'unlink',
      'chmod',
      'utimes',
    ].map(name => [name, write]),
  ),
  stat: probe,
  lstat: probe,
  copyFile: copy,
  cp: copy,
  link: copy,
  symlink: ([, link]) => explainPath('write', link),
  rename: files => files.slice(0, 2).forEach(file => explainPath('write', file)),
  access: ([file, mode]) => (typeof mode === 'number' && mode & W_OK ? write : probe)([file]),
  open([file, flags]) {
    const writes =
      typeof flags === 'number'
        ? flags & (O_WRONLY | O_RDWR | O_CREAT)
        : typeof flags === 'string' && /[wa+]/.test(flags)
    explainPath(writes ? 'write' : 'read', file)
  },
}

/**
 * Wraps a function in a proxy, which keeps its name, its length and its properties.
 * @param {any} owner
 * @param {string} name
 * @param {(target: Function, self: unknown, args: any[]) => unknown} apply
 */
export function intercept(owner, name, apply) {
  owner[name] = new Proxy(owner[name], { apply })
}

/**
 * @param {string} name
 * @param {Report} report
 * @param {(result: unknown) => boolean} [isMiss] for those that say so instead of throwing
 */
function watchSync(name, report, isMiss) {
  intercept(fs, name, (target, self, args) => {
    try {
      const result = Reflect.apply(target, self, args)
      if (isMiss?.(result)) report(args)
      return result
    } catch (error) {
      if (isRefusal(error)) report(args)
      throw error
    }
  })
}

/**
 * @param {string} name
 * @param {Report} report
 */
function watchCallback(name, report) {
  intercept(fs, name, (target, self, args) => {
    const callback = args.at(-1)
    if (typeof callback !== 'function') return Reflect.apply(target, self, args)
    return Reflect.apply(
      target,
      self,
      args.with(-1, (/** @type {unknown[]} */ ...outcome) => {
        if (isRefusal(outcome[0])) report(args)
        return callback(...outcome)
      }),
    )
  })
}

export function watchFiles() {
  for (const [name, report] of Object.entries(OPERATIONS)) {
    watchSync(`${name}Sync`, report, name.endsWith('stat') ? result => result === undefined : undefined)
    watchCallback(name, report)
  }
  watchSync('existsSync', probe, exists => !exists)
  watchSync('watch', read)
  for (const [name, report] of Object.entries(OPERATIONS)) {
    intercept(fs.promises, name, (target, self, args) =>
      Reflect.apply(target, self, args).catch((/** @type {unknown} */ error) => {
        if (isRefusal(error)) report(args)
        throw error
      }),
    )
  }
}
