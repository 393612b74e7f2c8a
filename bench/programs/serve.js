// A Cordis plugin that offers its host's tools as an MCP server on stdio, with no more work than that takes.
import { createInterface } from 'node:readline'

export const inject = ['tools']

export function apply(ctx) {
  const registered = name =>
    new Promise(done => {
      const stop = ctx.on('tools/change', () => void (ctx.tools.get(name) && done(stop())))
    })
  let calls = 0
  const methods = {
    initialize: ({ protocolVersion }) => ({
      protocolVersion,
      capabilities: { tools: {} },
      serverInfo: { name: 'cordis', version: '1' },
    }),
    'tools/list': () => ({
      tools: ctx.tools.schemas().map(({ name, description, parameters }) => ({ name, description, inputSchema: parameters })),
    }),
    'tools/call': async ({ name, arguments: args }) => {
      if (!ctx.tools.get(name)) await registered(name)
      const { signal } = new AbortController()
      const { content, isError } = await ctx.tools.execute({ callId: `call-${++calls}`, name, arguments: args, signal })
      return { content, isError }
    },
  }
  createInterface({ input: process.stdin }).on('line', async line => {
    const { id, method, params } = JSON.parse(line)
    if (id === undefined) return
    const reply = methods[method]
      ? { result: await methods[method](params) }
      : { error: { code: -32601, message: 'no such method' } }
    process.stdout.write(`${JSON.stringify({ jsonrpc: '2.0', id, ...reply })}\n`)
  })
}
