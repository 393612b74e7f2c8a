// Preloaded in a plugin's worker threads, so that they can import dsh's packages as the plugin can.
import { interceptImports } from './modules/imports.js'

interceptImports([], () => {})
