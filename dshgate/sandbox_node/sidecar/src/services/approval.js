// Approval by a person, through the gateway. A plugin's listener may refuse, but cannot approve.
import Approval from '@deepseek-ai/dsh-user-approval'
import { ask, currentRequest } from '../channel.js'
import { deferQuestion } from '../requests/foreign.js'

/** @typedef {import('@deepseek-ai/dsh-user-approval').ApprovalRequest} Request */

/** @param {Request} request */
async function askGateway({ toolName, reason = '', signal }) {
  // The gateway asks about a foreign call once the guards, which dsh runs next, have passed it too.
  if (deferQuestion(String(reason))) return 'allowed-once'
  // The gateway takes one question at a time for each of its requests.
  const request = currentRequest()
  const question = { request: request?.id ?? null, tool: String(toolName ?? ''), reason: String(reason) }
  const answer = Promise.resolve(request?.lastQuestion).then(() => ask('approval', question))
  if (request) request.lastQuestion = answer
  const cancelled = new Promise(resolve =>
    signal?.addEventListener('abort', () => resolve('cancelled'), { once: true }),
  )
  return (await Promise.race([answer, cancelled])) ?? 'unavailable'
}

export default class GatewayApproval extends Approval {
  /**
   * @override
   * @param {Request} request
   * @returns {Promise<any>}
   */
  async request(request) {
    if (request.signal?.aborted) return 'cancelled'
    /** @type {Promise<any> | undefined} */
    let asked
    const askOnce = () => (asked ??= askGateway(request))
    const outcome = await this.ctx.waterfall(/** @type {any} */ ('approval/request'), request, askOnce)
    return outcome === 'rejected' || outcome === 'cancelled' ? outcome : askOnce()
  }
}
