// dsh's local file system, which says what it could not reach. On its way it probes parent folders and
// stages drafts, so the paths that Node sees fail would ask for far more than the plugin wanted.
import LocalFileSystem from '@deepseek-ai/dsh-fs-local'
import { explain, silently } from '../denials/explain.js'
import { isRefusal } from '../denials/files.js'

const ACCESS = /** @type {const} */ ({
  resolve: undefined,
  stat: 'read',
  readText: 'read',
  streamText: 'read',
  readBytes: 'read',
  listDir: 'read',
  writeText: 'write',
  editText: 'write',
})

/** @param {any} error */
const wasRefused = error =>
  ['FS_NOT_FOUND', 'FS_PERMISSION_DENIED'].includes(error?.code) ||
  isRefusal(error) ||
  isRefusal(error?.cause)

const methods = /** @type {any} */ (LocalFileSystem.prototype)
for (const [name, kind] of Object.entries(ACCESS)) {
  const method = methods[name]
  methods[name] = async function (/** @type {any[]} */ ...args) {
    const report = () => kind && explain(kind, this.processPath(args[0]))
    try {
      const result = await silently(() => method.apply(this, args))
      if (result === undefined) report()
      return result
    } catch (error) {
      if (wasRefused(error)) report()
      throw error
    }
  }
}

export default LocalFileSystem
