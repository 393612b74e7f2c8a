// The plugin that every contender runs. Its config can name it and give it more tools.
import { defineTool } from '@deepseek-ai/dsh-tools'

export const inject = ['tools']

export function apply(ctx, { suffix = '', tools = 1 } = {}) {
  for (let number = 0; number < tools; number++) {
    const name = `echo${suffix}${number ? `_${number}` : ''}`
    ctx.tools.register(
      defineTool({
        name,
        description: `Gives back the text that ${name} was given.`,
        parameters: { text: { type: 'string', required: true, description: `What ${name} should say.` } },
        output: { schema: { type: 'string' }, render: (_, text) => [{ type: 'text', text }] },
        execute: async ({ text }) => text,
      }),
    )
  }
}
