// An ordinary dsh plugin. It checks no path: what it can read is up to the policy.
// After an edit, run `dshgate update example`.
import { readFile } from 'node:fs/promises'

export const name = 'example'
export const inject = ['tools']

export function apply(ctx) {
  ctx.tools.register({
    name: 'example_read',
    description: 'Read a text file.',
    parameters: {
      type: 'object',
      properties: { path: { type: 'string', description: 'Absolute, or relative to the workspace.' } },
      required: ['path'],
    },
    output: { schema: { type: 'string' }, render: (_args, text) => [{ type: 'text', text }] },
    execute: ({ path }) => readFile(path, 'utf8'),
  })
}
