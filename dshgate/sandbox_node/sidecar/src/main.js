// The sidecar: hosts one policy entry's plugins on the real Cordis, and answers the gateway.
// It shares a process with them, so nothing here is enforcement.
import './modules/shared.js'
import { serve } from './channel.js'
import { load, stop } from './loading/load.js'
import { checkSyntax } from './loading/dynamic.js'
import { call } from './requests/call.js'
import { runCommand } from './requests/command.js'
import { prompt, publish } from './requests/conversation.js'
import { abandon, after, before } from './requests/foreign.js'
import { describe } from './requests/manifest.js'
import { withinTurn } from './turns.js'

/** @type {Promise<void> | undefined} */
let loading

/**
 * Requests may be sent behind `load` without waiting for its answer.
 * @param {import('./channel.js').Handler} handler
 * @returns {import('./channel.js').Handler}
 */
const onceLoaded = handler => async (params, signal) => {
  if (!loading) throw new Error('no plugin has been loaded')
  await loading
  return handler(params, signal)
}

/** @param {import('./channel.js').Handler} handler */
const inTurn = handler => onceLoaded((params, signal) => withinTurn(() => handler(params, signal)))

// A worker that is handed the heap flags refuses to start.
process.execArgv = []
// One forgotten promise should not cost the calls that are in flight.
process.on('unhandledRejection', reason => console.error('unhandled rejection:', reason))

serve({
  async load(params) {
    if (loading) throw new Error('a sidecar loads once')
    await (loading = load(params))
    return params.describe ? describe() : {}
  },
  syntax: ({ code }) => checkSyntax(code),
  stop,
  call: inTurn(call),
  command: onceLoaded(runCommand),
  prompt: onceLoaded(prompt),
  events: onceLoaded(publish),
  'hook/before': inTurn(before),
  'hook/after': onceLoaded(after),
  'hook/abandon': onceLoaded(abandon),
})
