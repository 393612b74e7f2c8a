// Module hooks belong to one thread, so each of a plugin's workers has to install them again.
import { runtimeFolder } from 'dshgate:boot'

export function shareWithWorkers() {
  const threads = /** @type {any} */ (process.getBuiltinModule('node:worker_threads'))
  threads.Worker = new Proxy(threads.Worker, {
    construct(Worker, [file, options], subclass) {
      const execArgv = [...(options?.execArgv ?? []), '--require', `${runtimeFolder}/boot.cjs`]
      return Reflect.construct(Worker, [file, { ...options, execArgv }], subclass)
    },
  })
}
