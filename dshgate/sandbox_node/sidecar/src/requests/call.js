// A call of one of the plugin's own tools, through dsh's pipeline.
import { CallId } from '@deepseek-ai/dsh-llm'
import { agent } from '../agent.js'
import { currentRequest } from '../channel.js'
import { root, tools } from '../framework.js'
import { given } from '../loading/values.js'
import { blocksOf, textsOf } from '../mending/content.js'
import { service } from '../services/demand.js'
import { prepareTurn } from './conversation.js'
import { ownTool } from './foreign.js'

/** A pinned tool was there within the wait at pinning; a busy machine may need longer. */
const LEAST_WAIT_MS = 5000
let calls = 0

/**
 * @param {() => unknown} isThere
 * @param {'tools/change' | 'commands/change'} event
 * @param {AbortSignal} signal
 */
export function lateRegistration(isThere, event, signal) {
  return new Promise(resolve => {
    const finish = () => {
      stopListening()
      clearTimeout(timer)
      resolve(undefined)
    }
    const stopListening = root.on(event, () => void (isThere() && finish()))
    const timer = setTimeout(finish, signal.aborted ? 0 : Math.max(given.settleMs, LEAST_WAIT_MS))
    signal.addEventListener('abort', finish, { once: true })
  })
}

/**
 * An image block refers to the attachments service, which the host cannot reach.
 * @param {any} block
 */
async function withImageData(block) {
  if (block.type !== 'image') return block
  if (!block.attachment) {
    const { data, mimeType, mediaType, media_type } = block.source ?? block
    return { type: 'image', data, mimeType: mimeType ?? mediaType ?? media_type }
  }
  const { data } = await service('attachments').readImage(block.attachment)
  return { type: 'image', data: Buffer.from(data).toString('base64'), mimeType: block.attachment.mediaType }
}

/**
 * @param {{name: string, arguments: unknown}} request
 * @param {AbortSignal} signal
 */
export async function call({ name, arguments: args }, signal) {
  if (!ownTool(name)) await lateRegistration(() => ownTool(name), 'tools/change', signal)
  await prepareTurn()
  const result = await tools.execute({
    callId: CallId(`call-${++calls}`),
    name,
    arguments: args ?? {},
    agent,
    signal,
  })
  // Never `value`: a hook that redacts replaces only `content`.
  const blocks = blocksOf(result.content)
  const content = blocks.some(block => block.type === 'image')
    ? await Promise.all(blocks.map(withImageData))
    : blocks
  const advice = currentRequest()?.advice
  if (advice) content.push({ type: 'text', text: advice })
  return { isError: result.isError, content, contexts: textsOf(result.additionalContexts) }
}
