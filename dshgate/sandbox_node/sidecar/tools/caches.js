// Makes V8's compile caches by running the built sidecar, so that they hold the functions that a start runs.
import { spawn } from 'node:child_process'
import { once } from 'node:events'
import path from 'node:path'
import readline from 'node:readline'

const here = import.meta.dirname

/**
 * @param {string} dist
 * @param {string[]} imports shared modules for the sample plugin to import
 */
async function rehearse(dist, imports) {
  const command = ['--import', path.join(here, 'save-caches.js'), path.join(dist, 'boot.cjs')]
  // An empty environment: a cache made under NODE_OPTIONS would not fit a sandbox's Node.
  const sidecar = spawn(process.execPath, command, {
    env: {},
    stdio: ['ignore', 'inherit', 'inherit', 'pipe'],
  })
  const exited = once(sidecar, 'exit')
  const channel = /** @type {import('node:net').Socket} */ (sidecar.stdio[3])
  const packages = [{ name: 'sample', root: path.join(here, 'sample') }]
  const requests = [
    { method: 'load', params: { name: 'sample', packages, config: { imports }, workspace: here } },
    { method: 'call', params: { name: 'echo', arguments: { text: 'hello' } } },
  ]
  requests.forEach((request, id) => channel.write(JSON.stringify({ jsonrpc: '2.0', id, ...request }) + '\n'))
  let answered = 0
  for await (const line of readline.createInterface(channel)) {
    const { result, error } = JSON.parse(line)
    if (error || result?.isError) throw new Error(`the built sidecar does not work: ${line}`)
    if (result && ++answered === requests.length) channel.end()
  }
  const [status] = await exited
  if (status !== 0 || answered < requests.length) throw new Error(`the built sidecar exited with ${status}`)
}

/**
 * @param {string} dist
 * @param {string[]} chunks
 */
export async function writeCaches(dist, chunks) {
  await rehearse(dist, [])
  await rehearse(dist, chunks)
}
