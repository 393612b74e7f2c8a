import { defineTool } from '@deepseek-ai/dsh-tools'
import z from '@deepseek-ai/schemastery'

export const inject = ['tools', 'systemPrompt']
export const Config = z.object({ imports: z.array(z.string()), limit: z.number().default(1) })

/**
 * @param {import('@deepseek-ai/cordis').Context} ctx
 * @param {{imports: string[]}} config
 */
export async function apply(ctx, config) {
  for (const specifier of config.imports) await import(specifier)
  // This gives the worker's bundle its cache.
  if (config.imports.length) {
    const { Worker } = await import('node:worker_threads')
    const execArgv = ['--require', `${import.meta.dirname}/../save-caches.js`]
    await new Promise((resolve, reject) =>
      new Worker('', { eval: true, execArgv }).on('exit', resolve).on('error', reject),
    )
  }
  ctx.systemPrompt.section({ name: 'sample', order: 100, text: 'Echo.' })
  ctx.on('tools/pre-execute', (_, next) => next())
  ctx.tools.register(
    defineTool({
      name: 'echo',
      description: 'Echo.',
      parameters: { text: { type: 'string', required: true } },
      output: { schema: { type: 'string' }, render: (_, text) => [{ type: 'text', text }] },
      execute: async ({ text }) => text,
    }),
  )
}
