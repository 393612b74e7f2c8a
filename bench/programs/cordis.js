// The least that runs a dsh plugin: Cordis and dsh's tool pipeline, with no sandbox.
import { Context } from '@deepseek-ai/cordis'
import SystemPrompt from '@deepseek-ai/dsh-system-prompt'
import Tools from '@deepseek-ai/dsh-tools'
import * as plugin from './echo.js'
import * as serve from './serve.js'

const root = new Context()
for (const each of [SystemPrompt, Tools, plugin, serve]) root.plugin(each)
