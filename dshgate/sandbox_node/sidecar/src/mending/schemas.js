// Turns the ways in which plugins state a tool's parameters into JSON Schema.

const TYPES = new Set(['string', 'number', 'integer', 'boolean', 'null', 'object', 'array'])
const TYPE_ALIASES = new Map([
  ['int', 'integer'],
  ['float', 'number'],
  ['bool', 'boolean'],
  ['text', 'string'],
  ['dict', 'object'],
])

/** @param {any} value */
export const isRecord = value => typeof value === 'object' && value !== null && !Array.isArray(value)

/**
 * @param {Record<string, any>} fields each of which may carry dsh's `required: true`
 * @param {unknown} [listed] the names that a JSON Schema lists as required
 */
function objectFields(fields, listed) {
  const entries = Object.entries(fields).filter(([, field]) => field !== undefined)
  const flagged = entries
    .filter(([, field]) => field?.required === true || field?.meta?.required === true)
    .map(([name]) => name)
  const required = [...new Set([...(Array.isArray(listed) ? listed : []), ...flagged])]
  const properties = Object.fromEntries(entries.map(([name, field]) => [name, valueSchema(field)]))
  return required.length ? { properties, required } : { properties }
}

/**
 * A zod or schemastery schema, as JSON Schema.
 * @param {any} schema
 * @returns {any}
 */
function fromLibrary(schema) {
  const { vendor, jsonSchema } = schema['~standard']
  if (jsonSchema) return jsonSchema.input({ target: 'draft-2020-12' })
  if (vendor !== 'schemastery')
    throw new Error(`its parameters are a ${vendor} schema that cannot give JSON Schema`)
  const { type, meta, dict, inner, list, value } = schema
  const shapes = {
    object: { type, properties: dict },
    array: { type, items: inner },
    union: { anyOf: list },
    const: { const: value },
  }
  const shape = shapes[/** @type {keyof typeof shapes} */ (type)] ?? { type }
  return { ...shape, description: meta.description }
}

/**
 * @param {any} node
 * @returns {any}
 */
function valueSchema(node) {
  if (typeof node === 'string') return valueSchema({ type: node })
  if (node?.['~standard']) return valueSchema({ ...fromLibrary(node) })
  if (!isRecord(node)) return node
  const { required, ...schema } = node
  // dsh's "json" has no alias, and so admits any value.
  if (typeof schema.type === 'string' && !TYPES.has(schema.type)) schema.type = TYPE_ALIASES.get(schema.type)
  if (Array.isArray(required)) schema.required = required
  if (isRecord(schema.properties)) Object.assign(schema, objectFields(schema.properties, required))
  if (schema.items && !Array.isArray(schema.items)) schema.items = valueSchema(schema.items)
  for (const key of ['oneOf', 'anyOf', 'allOf'])
    if (Array.isArray(schema[key])) schema[key] = schema[key].map(valueSchema)
  return schema
}

/** @param {any} parameters */
function isJsonSchema({ type, properties, oneOf, anyOf, allOf, $ref, $schema }) {
  // A bare map may well have a parameter that is named "type" or "properties".
  return (
    type === 'object' ||
    [oneOf, anyOf, allOf].some(Array.isArray) ||
    typeof ($ref ?? $schema) === 'string' ||
    (type === undefined && isRecord(properties) && Object.values(properties).every(isRecord))
  )
}

/**
 * @param {any} parameters JSON Schema, a map or list of fields, a library's schema, or nothing
 * @returns {Record<string, unknown>}
 */
export function parameterSchema(parameters) {
  parameters ??= {}
  if (Array.isArray(parameters) && parameters.every(field => typeof field?.name === 'string')) {
    parameters = Object.fromEntries(parameters.map(({ name, ...field }) => [name, field]))
  }
  const whole = parameters['~standard'] || (isRecord(parameters) && isJsonSchema(parameters))
  if (!whole && !isRecord(parameters))
    throw new Error('its `parameters` are neither JSON Schema nor a map of fields')
  const schema = whole ? valueSchema(parameters) : objectFields(parameters)
  return JSON.parse(JSON.stringify({ type: 'object', ...schema }))
}
