// Installs the watchers that explain denials. None changes what an operation returns.
import { errorMonitor } from 'node:events'
import { getCallSites } from 'node:util'
import { runtimeFolder } from 'dshgate:boot'
import { beforeBuiltin, prepareBuiltin } from '../modules/shared.js'
import { noticeCertificate } from './certificates.js'
import { explain } from './explain.js'
import { intercept, watchFiles } from './files.js'
import { watchPrograms } from './programs.js'

const VARIABLE = /^[A-Z][A-Z0-9_]+$/
/** Read to find out where the code runs; nothing is lost while they are unset. */
const INCIDENTAL =
  /^(NODE_.*|XDG_.*|DEBUG|CI|(NO|FORCE)_COLOR|TERM|(LOCAL)?APPDATA|USERPROFILE|PATHEXT|COMSPEC|TMP|TEMP|.*_PROXY)$/
const REFUSED = new Set(['ECONNREFUSED', 'ENETUNREACH', 'EHOSTUNREACH', 'EADDRNOTAVAIL', 'EACCES', 'EPERM'])

/** @param {string} script */
const isPluginsOwn = script =>
  /^(file:|\/|plugin\.js$)/.test(script) &&
  !script.includes('/node_modules/') &&
  !script.startsWith(runtimeFolder)

/** Only a variable that is unset is looked for on the prototype, so one that is set costs nothing. */
function watchVariables() {
  Object.setPrototypeOf(
    process.env,
    new Proxy(Object.getPrototypeOf(process.env), {
      get(target, name, receiver) {
        const isTelling = typeof name === 'string' && VARIABLE.test(name) && !INCIDENTAL.test(name)
        if (isTelling && isPluginsOwn(getCallSites(2)[1]?.scriptName ?? '')) explain('env', name)
        return Reflect.get(target, name, receiver)
      },
    }),
  )
}

/**
 * A sandbox has no IPv6 route, so such a connection ends unseen by the gateway, which reports all others itself.
 * @param {any} error
 */
function explainConnection(error) {
  const { syscall, code, address, port } = error ?? {}
  if (syscall === 'connect' && REFUSED.has(code) && port && address.includes(':'))
    explain('host', `[${address}]:${port}`)
}

function watchConnections() {
  intercept(
    process.getBuiltinModule('node:net').Socket.prototype,
    'connect',
    (target, /** @type {any} */ socket, args) => {
      socket.once(errorMonitor, explainConnection)
      if (socket.encrypted) socket.once(errorMonitor, noticeCertificate.bind(null, args[0]?.host))
      return Reflect.apply(target, socket, args)
    },
  )
}

export function watchDenials() {
  watchVariables()
  beforeBuiltin(['net', 'tls', 'http', 'https', 'http2'], watchConnections)
  intercept(globalThis, 'fetch', (target, self, args) => {
    prepareBuiltin('net')
    return Reflect.apply(target, self, args)
  })
  beforeBuiltin(['fs', 'fs/promises'], watchFiles)
  beforeBuiltin(['child_process'], watchPrograms)
}
