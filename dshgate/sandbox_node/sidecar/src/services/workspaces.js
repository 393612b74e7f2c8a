// dsh's registry of workspaces, holding the policy's one.
import { Service } from '@deepseek-ai/cordis'
import Workspaces from '@deepseek-ai/dsh-workspace'
import { given } from '../loading/values.js'

export default class PolicyWorkspaces extends Workspaces {
  /** @override */
  async [Service.init]() {
    await super[Service.init]()
    await this.create(given.workspace)
  }
}
