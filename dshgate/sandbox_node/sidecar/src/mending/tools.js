// Tool definitions from other dsh releases, brought to the shape that this one registers.
import { snapshotJsonValue } from '@deepseek-ai/dsh-session'
import { defineTool as defineStrictly } from '@deepseek-ai/dsh-tools'
import { messageOf } from '../notes.js'
import { blocksOf } from './content.js'
import { withCauses } from './errors.js'
import { isRecord, parameterSchema } from './schemas.js'

/**
 * dsh refuses a value with an undefined field or a Date, which JSON has one way to write.
 * @param {unknown} value
 */
function asJson(value) {
  if (typeof value === 'string') return value
  return snapshotJsonValue(value) === undefined ? JSON.parse(JSON.stringify(value) ?? 'null') : value
}

/** @param {unknown} value */
const hasPromises = value =>
  isRecord(value) && Object.values(Object(value)).some(field => field instanceof Promise)

/**
 * JSON writes a field whose `await` was forgotten as `{}`, which would pass for an empty answer.
 * @param {object} value
 */
async function awaitFields(value) {
  const fields = await Promise.all(Object.values(value))
  return Object.fromEntries(Object.keys(value).map((key, index) => [key, fields[index]]))
}

/**
 * Without a renderer, a value that is already content is shown as such, and any other as JSON.
 * @param {unknown} _
 * @param {any} value
 */
function renderPlainly(_, value) {
  const content = value?.content ?? value
  const isContent =
    Array.isArray(content) &&
    content.length > 0 &&
    content.every(block => ['text', 'image'].includes(block?.type))
  return isContent ? content : [{ type: 'text', text: value ?? '' }]
}

/** @param {any} definition */
function mend(definition) {
  const { output, name, description } = definition
  const body = definition.execute ?? definition.handler ?? definition.run
  if (typeof name !== 'string' || !name) throw new Error('it has no `name`')
  if (typeof body !== 'function') throw new Error('it has no `execute` function')
  const render =
    [output?.render, definition.render].find(candidate => typeof candidate === 'function') ?? renderPlainly
  const parameters =
    definition.parameters ??
    definition.inputSchema ??
    definition.input_schema ??
    definition.schema ??
    definition.params
  return {
    ...definition,
    name,
    description: String(description ?? ''),
    parameters: parameterSchema(parameters),
    // Without presentationMeta: it is for dsh's own interface, and a fault in it would fail the call.
    output: {
      // Only the rendered text leaves the sandbox, so a value that strays from its schema misleads nobody.
      schema: {},
      render: (/** @type {any[]} */ ...args) => asJson(blocksOf(render.apply(output, args))),
    },
    async execute(/** @type {any[]} */ ...args) {
      try {
        const value = await body.apply(definition, args)
        return asJson(hasPromises(value) ? await awaitFields(value) : value)
      } catch (error) {
        throw withCauses(error)
      }
    },
  }
}

/**
 * dsh's `defineTool`. What it refuses is left for `register` to mend; the gateway checks the arguments.
 * @param {any} options
 */
export function defineTool(options) {
  try {
    return options.execute ? defineStrictly(options) : options
  } catch {
    return options
  }
}

/** @param {import('@deepseek-ai/dsh-tools').ToolRuntime} tools */
export function mendRegistrations(tools) {
  const register = tools.register
  tools.register = function (/** @type {any} */ first, /** @type {any} */ second = undefined) {
    const definition = typeof first === 'string' ? { name: first, ...second } : first
    try {
      return register.call(this, mend(definition))
    } catch (error) {
      throw new Error(`cannot register the tool "${definition?.name}": ${messageOf(error)}`, { cause: error })
    }
  }
}
