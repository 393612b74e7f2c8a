// Content blocks, as plugins really write them.

/** @param {unknown} value */
const asText = value => ({
  type: 'text',
  text: typeof value === 'string' ? value : JSON.stringify(value, null, 2),
})

/** @param {any} block */
function mendBlock(block) {
  if (typeof block?.type !== 'string') return asText(typeof block?.text === 'string' ? block.text : block)
  if (block.type === 'image') return block
  if (block.type === 'json') return asText(block.json ?? block.value ?? block.data ?? block)
  return asText(block.text ?? block.content ?? block.value ?? block)
}

/**
 * @param {any} content blocks, one block, a string, or a message or MCP result that holds any of them
 * @returns {any[]} text and image blocks
 */
export function blocksOf(content) {
  if (content?.type === undefined && content?.content !== undefined) return blocksOf(content.content)
  return [content]
    .flat()
    .filter(block => block !== undefined && block !== null)
    .map(mendBlock)
}

/** @param {unknown} content */
export const textOf = content =>
  blocksOf(content)
    .map(block => block.text ?? '[image]')
    .join('\n')

/** @param {readonly unknown[] | undefined} messages */
export const textsOf = messages => (messages ?? []).map(textOf).filter(Boolean)
