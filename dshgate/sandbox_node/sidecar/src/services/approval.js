// Approval by a person, through the gateway. A plugin's listener may refuse, but cannot approve.
import Approval from '@deepseek-ai/dsh-user-approval'
import { ask, currentRequest } from '../channel.js'
import { deferQuestion } from '../requests/foreign.js'

/** @typedef {import('@deepseek-ai/dsh-user-approval').ApprovalRequest} Request */

/** @param {Request} request */
async function askGateway({ toolName, reason = '', signal }) {
  // The gateway asks about a foreign call once the guards, which dsh runs next, have passed it too.
  if (deferQuestion(String(reason))) return 'allowed-once'
  const answer = ask('approval', { request: currentRequest()?.id ?? null, tool: String(toolName ?? ''), reason: String(reason) })
  const cancelled = new Promise(resolve => signal?.addEventListener('abort', () => resolve('cancelled'), { once: true }))
  return await Promise.race([answer, cancelled]) ?? 'unavailable'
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
