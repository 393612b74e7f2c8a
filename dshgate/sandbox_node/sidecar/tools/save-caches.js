// Preloaded by the build alone: at exit, saves a cache for each script that had none.
import fs from 'node:fs'
import vm from 'node:vm'

process.setMaxListeners(0)
vm.Script = class extends vm.Script {
  /**
   * @param {string} code
   * @param {vm.ScriptOptions} options
   */
  constructor(code, options) {
    super(code, options)
    if (this.cachedDataRejected) throw new Error(`V8 rejects the cache just made for ${options.filename}`)
    if (!options.cachedData)
      process.on('exit', () => fs.writeFileSync(`${options.filename}.cache`, this.createCachedData()))
  }
}
