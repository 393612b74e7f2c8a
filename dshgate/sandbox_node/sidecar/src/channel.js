// JSON-RPC with the gateway: one message a line on descriptor 3, so that a plugin's output cannot disturb it.
import { AsyncLocalStorage } from 'node:async_hooks'
import { openLines } from './descriptor.js'
import { messageOf } from './notes.js'

/**
 * @typedef {object} Request
 * @property {unknown} id
 * @property {AbortController} controller
 * @property {Set<string>} [explained] the denials already reported for it
 * @property {string} [advice] what to tell the caller beside its result
 * @property {Promise<unknown>} [lastQuestion] the approval last asked for in it
 */
/** @typedef {(params: any, signal: AbortSignal) => unknown} Handler */

const LARGEST_FRAME = 16 * 1024 * 1024
const METHOD_NOT_FOUND = -32601
const FAILED = -32000
/** JSON.stringify escapes only lone surrogates this way, and strict parsers refuse them. */
const LONE_SURROGATE = /\\(?:\\|ud[89a-f][0-9a-f]{2})/g

/** An error with a JSON-RPC code of its own. */
export class RpcError extends Error {
  /**
   * @param {number} code
   * @param {string} message
   */
  constructor(code, message) {
    super(message)
    this.code = code
  }
}

/** @type {(line: string) => void} */
let write
/** @type {Map<unknown, Request>} the gateway's requests that are not yet answered */
const inFlight = new Map()
/** @type {Map<number, (reply: any) => void>} */
const awaited = new Map()
/** @type {AsyncLocalStorage<Request>} */
const cause = new AsyncLocalStorage()
let lastId = 0

/** The unanswered request of the gateway that the running code descends from. */
export function currentRequest() {
  const request = cause.getStore()
  return request && inFlight.get(request.id) === request ? request : undefined
}

/** @param {object} message */
function send(message) {
  let line = JSON.stringify({ jsonrpc: '2.0', ...message })
  if (line.includes('\\ud'))
    line = line.replace(LONE_SURROGATE, match => (match.length > 2 ? '\uFFFD' : match))
  if (line.length > LARGEST_FRAME / 4 && Buffer.byteLength(line) >= LARGEST_FRAME) {
    throw new Error(`the result is ${Buffer.byteLength(line)} bytes, over the limit of 16 MiB for one frame`)
  }
  write(line)
}

/**
 * @param {string} method
 * @param {object} params
 */
export const notify = (method, params) => send({ method, params })

/**
 * @param {string} method
 * @param {object} params
 * @returns {Promise<unknown>} undefined if the gateway answers with an error
 */
export function ask(method, params) {
  return new Promise(resolve => {
    send({ id: ++lastId, method, params })
    awaited.set(lastId, resolve)
  })
}

/**
 * @param {Request} request
 * @param {Handler} handler
 * @param {unknown} params
 */
async function answer(request, handler, params) {
  const { id } = request
  try {
    const result = await handler(params ?? {}, request.controller.signal)
    if (id !== undefined) send({ id, result: result ?? {} })
  } catch (error) {
    const code = error instanceof RpcError ? error.code : FAILED
    if (id === undefined) console.error(error)
    else send({ id, error: { code, message: messageOf(error).slice(0, 16384) } })
  } finally {
    inFlight.delete(id)
  }
}

/** @param {Record<string, Handler>} handlers */
export function serve(handlers) {
  /** @param {any} message */
  function receive({ id, method, params, result }) {
    if (method === undefined) {
      awaited.get(id)?.(result)
      awaited.delete(id)
    } else if (method === 'cancel') {
      inFlight.get(params.id)?.controller.abort()
    } else if (Object.hasOwn(handlers, method)) {
      const request = { id, controller: new AbortController() }
      if (id !== undefined) inFlight.set(id, request)
      cause.run(request, answer, request, handlers[method], params)
    } else if (id !== undefined) {
      send({ id, error: { code: METHOD_NOT_FOUND, message: `no method named ${method}` } })
    }
  }

  write = openLines(
    3,
    line => receive(JSON.parse(line)),
    () => process.exit(0),
  )
}
