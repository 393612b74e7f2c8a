// Slash commands, which the gateway offers on its command line and as MCP prompts.
import { agent } from '../agent.js'
import { reasonOf } from '../mending/errors.js'
import { service } from '../services/demand.js'
import { lateRegistration } from './call.js'

/**
 * @param {{name: string, input?: string}} request
 * @param {AbortSignal} signal
 */
export async function runCommand({ name, input }, signal) {
  const commands = service('commands')
  const isRegistered = () => commands.find(agent, name)
  if (!isRegistered()) await lateRegistration(isRegistered, 'commands/change', signal)
  try {
    const ran = await commands.execute(agent, input ? `/${name} ${input}` : `/${name}`, [], signal)
    if (!ran) return { isError: true, text: `the plugin has no command named ${name}` }
    return { isError: ran.result.kind === 'error', text: ran.result.text ?? '' }
  } catch (error) {
    return { isError: true, text: reasonOf(error) }
  }
}
